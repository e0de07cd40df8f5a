import re
import subprocess
import sys

from tests.support.torchrun import ROOT


def test_the_image_example_trains_on_every_image_and_learns(tmp_path):
    command = sys.executable, "examples/images.py", f"--output={tmp_path}", "--workers=1"
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    epochs = re.findall(r"epoch \d: (\d+) images, (\d+)% right", result.stdout)
    assert [seen for seen, _ in epochs] == ["1500"] * 3
    assert int(epochs[-1][1]) > 90
