"""Image-sized samples: the cost of moving 19 MB batches."""

from harness import options
from small import compare_with
from synthetic import Large

if __name__ == "__main__":
    compare_with(2, "large", Large(), options(__doc__), with_cpu=True)
