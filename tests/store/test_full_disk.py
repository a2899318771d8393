import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_on_a_full_disk_deleting_stopping_and_starting_work_and_the_room_comes_back(tmp_path):
    mount = 'mount -t tmpfs -o size=128m tmpfs "$0" && exec "$@"'
    on_own_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
    if not shutil.which("unshare") or subprocess.run([*on_own_disk, "true"], capture_output=True).returncode:
        pytest.skip("needs Linux's user namespaces, to mount a small file system")
    command = [*on_own_disk, sys.executable, "-m", "tests.store.full_disk", tmp_path]
    ran = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
