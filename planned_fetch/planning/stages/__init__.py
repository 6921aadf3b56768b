"""The pure stages of a plan: order, pack, mix and group."""
