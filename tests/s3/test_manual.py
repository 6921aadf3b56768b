"""The manual's page on S3. It is here for the server that these tests share."""

from tests.docs.data import write_clicks, write_frames
from tests.docs.pages import following
from tests.s3.server import ACCESS_KEY, REGION, SECRET_KEY


def test_the_s3_guide_reads_both_kinds_of_table(server, upload, tmp_path):
    write_frames(tmp_path)
    write_clicks(tmp_path / "clicks")
    access = {"endpoint": server.endpoint, "region": REGION, "key": ACCESS_KEY, "secret": SECRET_KEY}
    bucket = upload().removeprefix("s3://")
    with following("docs/guides/s3.md", tmp_path) as page:
        page.run(bucket=bucket, **access)
        assert [row["year"].item() for row in page["clicks"]] == 10 * [2024] + 10 * [2025]
        assert [page["frames"][index]["reward"].item() for index in range(3)] == [0, 1, 2]
