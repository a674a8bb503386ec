"""The `narrowcast compare` command."""

import json
import subprocess
from html.parser import HTMLParser

import pytest
import torch
from safetensors.torch import save_file

UNSAFE_NAMES = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=alert(2)>&amp;',
    "\x1b[2J\u202e\x9b",
]


def run_compare(*arguments, exit_code=0):
    command = ["narrowcast", "compare", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert process.returncode == exit_code, process.stderr
    return process.stderr if exit_code else process.stdout


@pytest.fixture
def save_checkpoint(tmp_path):
    torch.manual_seed(0)

    def save_tensors(tensors):
        save_file(tensors, tmp_path / "in.safetensors")
        return tmp_path / "in.safetensors"

    return save_tensors


def test_compare_statistics_match_full_tensor(client, save_checkpoint):
    tensors = {
        "chunked": (torch.randn(2100, 1024) * torch.logspace(-3, 2, 2100)[:, None]).bfloat16(),
        "huge": torch.randn(40, 96) * 1e30,
        "tiny": torch.randn(40, 96) * 1e-30,
        "experts": (torch.randn(3, 130, 160) * torch.tensor([1, 7, 50]).view(3, 1, 1)).half(),
    }
    path = save_checkpoint(tensors)
    report = json.loads(run_compare(path, "--json"))
    assert [layer["name"] for layer in report["layers"]] == sorted(tensors)
    for layer in report["layers"]:
        w = tensors[layer["name"]]
        assert len(layer["formats"]) == 6
        for row in layer["formats"]:
            q = client.quantize(w, row["format"], rule=row["rule"])
            dequantized = client.dequantize(q).double()
            planes = [plane for plane in (q.data, q.scales, q.global_scale) if plane is not None]
            assert row["bytes"] == sum(plane.nbytes for plane in planes)
            assert row["error"] == pytest.approx(
                (dequantized - w).norm() / w.double().norm(), rel=1e-9
            )
            assert row["vanished"] == ((dequantized == 0) & (w != 0)).sum()
    for i, total in enumerate(report["totals"]):
        size = sum(layer["formats"][i]["bytes"] for layer in report["layers"])
        assert (total["bytes"], total["checkpoint_bytes"], total["layers"]) == (size, size, 4)


def test_compare_counts_clamped_and_underflowed_values(save_checkpoint):
    w = torch.zeros(2, 32)
    w[0, :7] = torch.tensor([7.5, -7.25, 7, 6.5, 0.25, -0.125, 0.375])
    w[1, :3] = torch.tensor([480, 464, -500])
    flags = [f"--format={name}" for name in ("mxfp4:floor", "mxfp4:rceil", "mxfp8:floor")]
    totals = json.loads(run_compare(save_checkpoint({"w": w}), "--json", *flags))["totals"]
    # Under `floor`, 7.5, 7.25 and 7 are 480, 464 and 448 in e4m3, and 464 is 7.25 in e2m1.
    assert [(row["clamped"], row["vanished"]) for row in totals] == [(5, 2), (0, 3), (3, 0)]


def test_compare_reports_skipped_tensors_at_original_size(save_checkpoint):
    tensors = {"unaligned": torch.ones(4, 48), "zeros": torch.zeros(4, 32), "vector": torch.ones(8)}
    path = save_checkpoint(
        tensors | {"nan": torch.full((4, 32), torch.nan), "empty": torch.ones(0, 32)}
    )
    report = json.loads(run_compare(path, "--json", "--format", "mxfp4"))
    assert {row["name"] for row in report["skipped"]} == {"nan", "empty", "vector"}
    unaligned, zeros = (layer["formats"][0] for layer in report["layers"])
    assert "multiple of 32" in unaligned["skipped"] and (zeros["error"], zeros["snr_db"]) == (
        0,
        None,
    )
    assert report["totals"][0]["checkpoint_bytes"] == 4 * (4 * 48 + 8 + 4 * 32) + 68
    assert "no fit" in run_compare(path)
    assert "multiple of 32" in run_compare(path, "--format=mxfp4", "--exclude=zeros", exit_code=1)
    assert "rceil" in run_compare(path, "--format=block_fp8:search", exit_code=2)


def test_compare_reports_zero_error_for_source_format(save_checkpoint, tmp_path):
    path, flag = save_checkpoint({"a.weight": torch.randn(64, 64)}), "--format=fp4_planar"
    subprocess.run(["narrowcast", "quantize", path, tmp_path / "q.safetensors", flag], check=True)
    (total,) = json.loads(run_compare(tmp_path / "q.safetensors", "--json", flag))["totals"]
    assert (total["error"], total["checkpoint_bytes"]) == (0, 64 * 34)


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), set()
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.add(data)


def test_compare_escapes_tensor_names(save_checkpoint, tmp_path):
    tensors = {name: torch.randn(4, 32) for name in UNSAFE_NAMES}
    path = save_checkpoint(tensors | {f"{name} ": torch.ones(3) for name in UNSAFE_NAMES})
    table = run_compare(path)
    assert table.isascii() and all(line.isprintable() for line in table.split("\n"))
    run_compare(path, "--html", tmp_path / "page.html")
    page = ParsedPage(tmp_path / "page.html")
    assert {"svg", "table"} <= page.tags and not page.tags & {"script", "img", "link"}
    assert not page.attributes & {"src", "href", "onerror"}
    assert {UNSAFE_NAMES[0], UNSAFE_NAMES[1], UNSAFE_NAMES[1] + " "} <= page.texts
    assert not any("\x1b" in text or "\u202e" in text for text in page.texts)


def test_compare_html_needs_force_and_never_overwrites_input(save_checkpoint, tmp_path):
    path, page = save_checkpoint({"w": torch.ones(4, 32)}), tmp_path / "page.html"
    page.write_text("existing")
    before = path.read_bytes()
    assert "--force" in run_compare(path, "--html", page, exit_code=1)
    assert "input" in run_compare(path, "--html", path, "--force", exit_code=1)
    assert (page.read_text(), path.read_bytes()) == ("existing", before)
    run_compare(path, "--html", page, "--force")
    assert "svg" in ParsedPage(page).tags


def write_sensitivities(path, groups, **overrides):
    rows = [{"tensors": names, "sensitivity": value} for names, value in groups]
    path.write_text(json.dumps({"version": 1, "format": "nvfp4", "groups": rows} | overrides))
    return path


def test_compare_ranks_groups_by_sensitivity(save_checkpoint, tmp_path):
    names = ["a", "b", *UNSAFE_NAMES]
    path = save_checkpoint({name: torch.randn(4, 32) for name in names})
    file = write_sensitivities(tmp_path / "sensitivity.json", [(["a"], 1), (names[1:], 3)])
    report = json.loads(run_compare(path, "--sensitivity", file, "--json"))["sensitivity"]
    assert report["groups"] == [
        {"tensors": names[1:], "sensitivity": 3, "loss_fraction": 0.75, "element_fraction": 0.8},
        {"tensors": ["a"], "sensitivity": 1, "loss_fraction": 0.25, "element_fraction": 0.2},
    ]
    table = run_compare(path, "--sensitivity", file)
    assert '75.0%   80.0%  "b" and 3 more\n  25.0%   20.0%  "a"\n' in table

    html = tmp_path / "page.html"
    run_compare(path, "--sensitivity", file, "--html", html, "--include", "a")
    page = ParsedPage(html)
    assert {"The most sensitive layers", "75.0%", "1 more"} <= page.texts
    assert not page.tags & {"script", "img"} and not any("\x1b" in text for text in page.texts)
    assert "input" in run_compare(
        path, "--sensitivity", file, "--html", file, "--force", exit_code=1
    )


@pytest.mark.parametrize(
    ("groups", "overrides", "message"),
    [
        ([(["missing"], 1)], {}, 'no tensor "missing"'),
        ([(["a"], -1)], {}, "got -1"),
        ([(["a"], float("nan"))], {}, "parse error"),
        ([(["a"], "high")], {}, "must be number"),
        ([([], 1)], {}, "group 0 has no tensors"),
        ([], {}, "groups is empty"),
        ([(["a"], 1)], {"version": 2}, "version must be 1"),
        ([(["a"], 1)], {"format": "<b>"}, "format must be one of"),
    ],
)
def test_compare_rejects_invalid_sensitivities(
    save_checkpoint, tmp_path, groups, overrides, message
):
    path = save_checkpoint({"a": torch.ones(4, 32)})
    file = write_sensitivities(tmp_path / "sensitivity.json", groups, **overrides)
    assert message in run_compare(path, "--sensitivity", file, exit_code=1)
