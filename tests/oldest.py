"""For `make test-oldest`: the lowest versions that setup.cfg declares, and what cannot run on them.

As a script, it prints pins for the required packages and for the extras that are named. As a plugin
of pytest, it leaves out the tests whose own tools are too old beside those pins.
"""

import configparser
import re
import sys
from pathlib import Path

# Files and folders, which cannot be imported or need transformers 5 throughout.
NOT_COLLECTED = {
    "tests/chat/test_k3.py",
    "tests/chat/test_templates.py",
    "tests/examples",
    "tests/images",
    "tests/integrations",
    "tests/tasks/test_models.py",
}
SKIPPED = {
    "test_an_object_is_followed_also_where_it_departs_from_its_file": "transformers 5",
    "test_find_on_the_command_line_in_other_formats": "the file size that a later pyarrow writes",
    "test_json_in_maps_is_parsed_and_bad_json_is_a_bad_record": "pyarrow's JSON type",
    "test_less_common_column_types_are_read": "a pyarrow that writes string views",
    "test_offline_a_config_that_the_cache_knows_nothing_of_is_refused": (
        "a huggingface_hub that can go offline after its first request"
    ),
    "test_real_ranks_keep_the_promises_and_exit_cleanly": "a model of transformers 5",
    "test_small_row_groups_share_a_request": "a pyarrow that writes no metadata between columns",
    "test_texts_that_spell_json_stay_text_where_datasets_has_left_a_trace": "datasets' JSON type",
    "test_the_lists_of_a_frame_from_parquet_are_lists": "a pyarrow that keeps the order of keys",
    "test_values_of_the_json_type_are_parsed_at_any_depth": "datasets' JSON type",
}


def lowest_pins(extras):
    setup = configparser.ConfigParser()
    setup.read(Path(__file__).parents[1] / "setup.cfg", "utf-8")
    lists = [setup["options.extras_require"][extra] for extra in extras]
    lines = "\n".join([setup["options"]["install_requires"], *lists]).splitlines()
    # Those with a marker are for later Pythons.
    for requirement in (line for line in lines if line and ";" not in line):
        if not (match := re.match(r"([\w.-]+)>=([\w.]+)", requirement)):
            raise SystemExit(f"setup.cfg gives {requirement} no lowest version. Add one with >=.")
        yield f"{match[1]}=={match[2]}"


def pytest_ignore_collect(collection_path, config):
    return collection_path in {config.rootpath / path for path in NOT_COLLECTED} or None


def pytest_configure():
    import pytest
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    # Its tokenizers serve as a reference, but `for_model` refuses its models.
    PreTrainedModel.post_init = lambda model: pytest.skip("needs a model of transformers 5")
    apply = PreTrainedTokenizerBase.apply_chat_template

    def apply_as_in_5(*arguments, **options):
        return apply(*arguments, **{"return_dict": options.get("tokenize", True)} | options)

    PreTrainedTokenizerBase.apply_chat_template = apply_as_in_5


def pytest_runtest_setup(item):
    import pytest

    if lacking := SKIPPED.get(item.originalname):
        pytest.skip(f"needs {lacking}")


if __name__ == "__main__":
    print("\n".join(lowest_pins(sys.argv[1:])))
