import json
import subprocess
import sys

import soak


def test_mixed_jobs_and_faults_leave_no_wrong_byte_hang_or_growth(tmp_path, device):
    threads = "6" if device == "cpu" else "12"
    arguments = [tmp_path, "--device", device, "--seconds", "30", "--threads", threads]
    done = subprocess.run(
        [sys.executable, soak.__file__, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    wanted = {"interrupts", *(job.__name__ for job in soak.JOBS)}
    assert json.loads(done.stdout)["jobs"].keys() >= wanted
