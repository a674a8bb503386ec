"""Tests that a step of the GPU bundle's check cannot cost another step its result."""

import sys
import tempfile
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[3] / "bench/gpu"))

import cases
from report import Report
from runner import Runner, Step

TABLES = cases.make_case_lists(["block_fp8", "fp4_planar"], cases.SIZES["small"])


def make_step(name, seconds, final_command, **options):
    """Returns a step that prints the timing of one linear case, and then runs `final_command`."""
    script = f"printf '{seconds}\\t1000\\tGPU\\t{TABLES.linear[0]}\\n'; {final_command}"
    return Step(name, ["sh", "-c", script], **options)


class RunnerTest(unittest.TestCase):
    def run_steps(self, *steps):
        """Returns the report's text and whether the check failed."""
        directory = Path(self.enterContext(tempfile.TemporaryDirectory()))
        with Runner(directory, Report(directory / "report.md", TABLES)) as runner:
            for step in steps:
                runner.wait_for(runner.start_steps([step]))
        return (directory / "report.md").read_text(), runner.has_failure

    def test_keeps_results_around_hang_crash_and_missing_program(self):
        text, has_failure = self.run_steps(
            make_step("linear", 2.5e-6, "sleep 600", timeout_seconds=2),
            make_step("linear-mma-sync", 1e-6, "kill -SEGV $$"),
            Step("memcheck", ["/nonexistent/compute-sanitizer"]),
            make_step("torch", 4e-6, "true"),
        )
        self.assertTrue(has_failure)
        self.assertIn(f"| {TABLES.linear[0]} | 2.5 | 0 | 1.60x | 1.0 | 1 | 4.00x | 4.0 |", text)
        for result in "linear | FAILED: timeout", "mma-sync | FAILED with", "memcheck | FAILED":
            self.assertIn(result, text)

    def test_skipped_step_and_failed_baseline_do_not_fail_check(self):
        text, has_failure = self.run_steps(
            Step("linear-mma-sync", ["sh", "-c", "echo no GPU; exit 77"]),
            Step("humming", ["false"], is_baseline=True),
        )
        self.assertFalse(has_failure)
        self.assertIn("skipped: no GPU", text)


if __name__ == "__main__":
    unittest.main()
