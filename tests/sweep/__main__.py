"""Packs documents for every causal and image-text class of the installed transformers.

Each is built small, and must give the logits of each document alone or be refused by `for_model`.
It fails if one does not, or if chunkdata/models/swept.py is not what the sweep finds.
With --plain it tries `model(**batch)` instead, and fails if an ordinary model is not right.
"""

import argparse
import contextlib
import multiprocessing
import os
import re
import resource
import signal
import sys
import textwrap
import warnings
from collections import Counter, defaultdict
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # Some configurations would fetch those of their parts.

import torch
import transformers

from chunkdata.models import swept
from chunkdata.models.forms import Form
from chunkdata.models.isolation import names_of
from chunkdata.models.probe import NoProbe, isolates
from tests.sweep.kernels import flash_attention, scan_kernels, takes_flash_attention
from tests.sweep.plain import loaded_batch, plain_outcomes
from tests.sweep.tiny import classes, tiny_model
from tests.sweep.trials import (
    first_right_form,
    logits_alone,
    outcome_of_for_model,
    outcome_without_kernels,
)

FORMS = {
    "positions": Form.POSITIONS,
    "axes": Form.AXES,
    "bounds": Form.BOUNDS,
    "bounds axes": Form.BOUNDS | Form.AXES,
    "bounds one_row": Form.BOUNDS | Form.ONE_ROW,
    "recurrent": Form.RECURRENT,
    "recurrent axes": Form.RECURRENT | Form.AXES,
}
NAMES = {form: name for name, form in FORMS.items()} | {None: "leaks"}
DENSE = [form for name, form in FORMS.items() if "bounds" not in name]
HARMLESS = r"\w*(_bias|use_cache|tie_\w+|output_\w+|return_\w+|norm_topk_prob|is_encoder_decoder)"
HEADER = '''"""How each model keeps packed documents apart, without and with flash attention.

Written by `python -m tests.sweep --write`. Do not edit it.
"""
'''


def variants(model):
    """Each setting that is true or false turned round, a window, and nothing but attention."""
    settings = model.config.get_text_config(decoder=True).to_dict()
    for name, value in settings.items():
        if isinstance(value, bool) and not re.fullmatch(HARMLESS, name):
            yield {name: not value}
    if settings.get("sliding_window", 0) is None:
        yield {"sliding_window": 8}
    if set(settings.get("layer_types") or ["full_attention"]) != {"full_attention"}:
        yield {"layer_types": ["full_attention"] * len(settings["layer_types"])}


def examine(name, model, changes):
    """The verdicts without and with flash attention, and what `for_model` does in each case."""
    models = [model, tiny_model(name, "sdpa", **changes)] if model._supports_sdpa else [model]
    forms = {first_right_form(each, DENSE) for each in models}
    form = next(iter(forms))
    dense = NAMES[form] if len(forms) == 1 else "untried"
    flash = "leaks" if dense == "leaks" else "untried"
    outcomes = [outcome_of_for_model(each) for each in models]
    if "recurrent" in dense:
        outcomes.append(outcome_without_kernels(model, form))
    with scan_kernels(model):
        if "recurrent" in dense:
            outcomes.append(outcome_of_for_model(model))
        if dense not in ("leaks", "untried") and takes_flash_attention(model):
            alone = logits_alone(model)
            with flash_attention(model):
                # The stand-in has no attention sinks, so where it can, it serves the oracle too.
                alone = logits_alone(model) if (usable := runs(model)) else alone
                wider = [form | Form.BOUNDS, form | Form.BOUNDS | Form.ONE_ROW]
                if (right := first_right_form(model, wider, alone)) or usable:
                    flash = NAMES[right]
                    outcomes.append(outcome_of_for_model(model, alone))
    return {"names": names_of(model.config), "verdict": (dense, flash), "outcomes": outcomes}


def runs(model):
    with contextlib.suppress(Exception):
        return logits_alone(model).isfinite().all()


def probe_accepts(model):
    with contextlib.suppress(NoProbe):
        return isolates(model, Form.POSITIONS, 256, 48)


def limit_this_process():
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    signal.signal(signal.SIGALRM, lambda *_: sys.exit("It takes too long."))
    signal.alarm(600)


def try_plainly(name):
    """The model's name in the table, and its outcomes; or None if it is not built."""
    limit_this_process()
    with contextlib.suppress(Exception, SystemExit):
        model = tiny_model(name, "sdpa" if getattr(transformers, name)._supports_sdpa else "eager")
        return names_of(model.config)[0], plain_outcomes(model, loaded_batch(2))


def sweep_plainly(pool, names):
    verdicts = {name: pair for pair, text in swept.VERDICTS.items() for name in text.split()}
    groups = defaultdict(list)
    for name, found in zip(names, pool.imap(try_plainly, names), strict=True):
        print(name, found or "not built", flush=True)
        if found:
            groups[verdicts.get(found[0], ("untried",) * 2), found[1]].append(name)
    problems = []
    for (verdict, outcomes), group in sorted(groups.items()):
        print(f"{len(group):4} swept as {verdict}, called plainly {outcomes}: {' '.join(group)}")
        if verdict == ("positions", "bounds") and "WRONG" in outcomes:
            problems.append(f"Wrong when called plainly: {' '.join(group)}")
    return "\n".join(problems) or None


def sweep_class(name):
    limit_this_process()
    try:
        model = tiny_model(name)
    except (Exception, SystemExit) as error:
        return name, " ".join(repr(error).split())[:300]
    found = [examine(name, model, {}) | {"changes": {}, "probe": probe_accepts(model)}]
    for changes in variants(model):
        if found[0]["verdict"][0] == "leaks" and "layer_types" not in changes:
            continue
        with contextlib.suppress(Exception):  # Not all settings go together.
            other = tiny_model(name, **changes)
            same = names_of(other.config), NAMES[first_right_form(other, DENSE)]
            if same != (found[0]["names"], found[0]["verdict"][0]):
                found.append(examine(name, other, changes) | {"changes": changes})
    return name, found


def table_of(results):
    """A model that goes both ways under one name is left out, so that it gets probed."""
    outer, inner = defaultdict(set), defaultdict(set)
    for found in results:
        for each in found:
            outer[each["names"][0]].add(each["verdict"])
            if each["verdict"][0] not in ("leaks", "untried"):
                inner[each["names"][1]].add(each["verdict"])
    table = defaultdict(list)
    for name, verdicts in sorted((inner | outer).items()):
        dense, flash = map(set, zip(*verdicts, strict=True))
        flash.discard("untried")
        if len(dense) == 1 and "untried" not in dense:
            table[dense.pop(), flash.pop() if len(flash) == 1 else "untried"].append(name)
        else:
            print(f"{name} is left to the probe: {sorted(verdicts)}")
    return dict(sorted(table.items()))


def write(table):
    version = ", ".join(transformers.__version__.split(".")[:2])
    lines = [HEADER, f"TRANSFORMERS = {version}", "VERDICTS = {"]
    for (dense, flash), names in table.items():
        text = textwrap.fill(
            " ".join(names), 100, initial_indent=" " * 8, subsequent_indent=" " * 8
        )
        lines.append(f'    ("{dense}", "{flash}"): """\n{text}\n    """,')
    Path(swept.__file__).write_text("\n".join([*lines, "}\n"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("classes", nargs="*", help="only these, such as LlamaForCausalLM")
    parser.add_argument("--write", action="store_true", help="rewrite the table")
    parser.add_argument("--plain", action="store_true", help="try model(**batch) instead")
    args = parser.parse_args()
    if args.write and args.classes:
        parser.error("--write takes all classes")
    transformers.logging.set_verbosity(50)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    probe_accepts(tiny_model("LlamaForCausalLM"))  # Each child starts with the imports done.

    built, counts = {}, Counter()
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        if args.plain:
            return sweep_plainly(pool, args.classes or list(classes()))
        for name, found in pool.imap(sweep_class, args.classes or classes()):
            if isinstance(found, str):
                counts["do not build small, or take no text alone"] += 1
                print(f"{name}: not built: {found}", flush=True)
                continue
            built[name], dense = found, found[0]["verdict"][0]
            counts[
                f"{dense}; the probe {'accepts' if found[0]['probe'] else 'refuses'} positions"
            ] += 1
            for each in found:
                print(name, *each.values(), flush=True)
    print(*(f"{number:4} {kind}" for kind, number in sorted(counts.items())), sep="\n")

    table = table_of(built.values())
    if args.write:
        write(table)
    problems = [
        f"{name} {each['changes']}: {each['outcomes']} for {each['verdict']}"
        for name, found in built.items()
        for each in found
        if "WRONG" in each["outcomes"]
        or (each["verdict"][0] in ("positions", "axes") and each["outcomes"][0] == "refused")
    ]
    if not args.classes and table != {key: text.split() for key, text in swept.VERDICTS.items()}:
        problems.append("The table was out of date. Rewrite it with --write, then run this again.")
    return "\n".join(problems) or None


if __name__ == "__main__":
    sys.exit(main())
