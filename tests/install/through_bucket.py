"""Usage: through_bucket.py SRC DST. Converts by way of a bucket, with the installation of the Python that runs this."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))
from support import servers

servers.forget_clouds()
with tempfile.TemporaryDirectory() as folder, servers.minio(Path(folder)) as endpoint:
    os.environ.update(servers.VARIABLES, AWS_ENDPOINT_URL=endpoint)
    subprocess.run([Path(sys.executable).with_name("optstate"), "convert", sys.argv[1], "s3://test/run"], check=True)
    subprocess.run([sys.executable, "-m", "optstate", "convert", "s3://test/run", sys.argv[2]], check=True)
