"""Runs the examples that write the manual's pictures, and captures the report: python docs/make_pictures.py"""

import re
import subprocess
import tempfile
from contextlib import chdir
from pathlib import Path

import bochner

DOCS = Path(__file__).resolve().parent


def list_examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def capture_report(picture):
    """The top of the report on the walkthrough's generated loans."""
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        exec(list_examples(DOCS / "walkthrough.md")[0], {})
        data = bochner.ingest("loans.csv", "loans.zarr", target="status", id="loan", categorical="branch")
        classes = {"hybrid": bochner.HybridClassifier, "lssvm": bochner.LSSVMClassifier}
        models = {name: cls(pos_label="default", threshold="f1").fit(data.train) for name, cls in classes.items()}
        bochner.write_report(models, data, page := Path("report.html").resolve(), quick=True)
        flags = ["--headless", "--no-sandbox", "--hide-scrollbars", "--window-size=1200,1300"]
        subprocess.run(["chromium", *flags, f"--screenshot={picture}", page.as_uri()], check=True, capture_output=True)


if __name__ == "__main__":
    with chdir(DOCS / "pictures"):
        for page in sorted(DOCS.glob("*.md")):
            for code in list_examples(page):
                if "plt.imsave" in code:
                    exec(code, {})
    capture_report(DOCS / "pictures" / "report.png")
