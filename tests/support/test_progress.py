import io
import sys

from tqdm import tqdm

from pathembed.support import progress
from pathembed.support.progress import progress_bar


def test_a_log_gets_a_whole_line_now_and_then(monkeypatch, capsys):
    now = [0]
    monkeypatch.setattr(progress, "monotonic", lambda: now[0])
    for step in progress_bar(range(100), desc="Reading", shown=True, mininterval=0, miniters=1):
        now[0] += 1
        if step == 70:
            tqdm.write("A warning.", sys.stderr)
    lines = capsys.readouterr().err.split("\n")
    assert [line.partition(" [")[0] for line in lines] == [
        "Reading:  30% 30/100",
        "Reading:  60% 60/100",
        "A warning.",
        "Reading:  90% 90/100",
        "",
    ]


def test_a_short_job_leaves_a_clean_log(capsys):
    assert list(progress_bar(range(3), shown=True)) == [0, 1, 2]
    assert capsys.readouterr().err == ""


def test_a_terminal_gets_a_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    list(progress_bar(range(3), shown=True))
    assert "\r100%|" in sys.stderr.getvalue()
