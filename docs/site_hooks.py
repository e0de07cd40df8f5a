"""Adds to the site what lies outside docs/: the README, linked source files and the docstrings."""

import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[1]
TOP_PAGES = {"index.md": "README.md"} | {name: name for name in ("CONTRIBUTING.md", "CHANGELOG.md")}
SOURCE_LINK = re.compile(r"\]\(\.\./([\w/]+\.py)\)")

ADAPTERS = [
    "transformers.ChunkTrainer",
    "trl.ChunkSFTTrainer",
    "trl.ChunkDPOTrainer",
    "trl.ChunkKTOTrainer",
    "trl.ChunkRewardTrainer",
    "trl.ChunkGRPOTrainer",
    "trl.ChunkRLOOTrainer",
    "accelerate.prepare_loader",
    "lightning.ChunkDataModule",
    "deepspeed.prepare_loader",
    "torchtitan.ChunkDataLoader",
]
# Classes have further methods that a release may change, so only these are shown.
MEMBERS = {
    "ArrayTask": "encode",
    "Batch": "to for_model weighted_loss show varlen_arguments additive_mask flex_mask "
    "shard_sequence",
    "ChunkDataReader": "__call__",
    "ChunkDataset": "reset",
    "ChunkLoader": "state_dict load_state_dict peek skip set_weights exclude estimate_steps close "
    "epoch step optimizer_step ends_optimizer_step progress stats origins source_ids num_replicas",
    "ConversationRenderer": "render settings",
    "DistributedChunkSampler": "set_epoch set_rank",
    "FileFormat": "records decode",
    "K3Renderer": "encode loss_mask get_assistant_token_ids",
    "LossBySource": "update compute reset",
    "Sample": "conversation",
    "TokenTask": "encode",
}


def docstrings_page():
    def entry(name):
        members = MEMBERS.get(name, "").split()
        options = {"members": members or False, "inherited_members": members}
        return f"::: chunkdata.{name}\n    options: {options}"

    # Read, not imported, so that the site builds without torch.
    imports = griffe.load("chunkdata", search_paths=[ROOT]).imports
    exports = sorted((name for name in imports if "chunkdata." in imports[name]), key=str.lower)
    parts = ["# Docstrings", "## chunkdata", *map(entry, exports), "## chunkdata.integrations"]
    return "\n\n".join([*parts, *(entry(f"integrations.{name}") for name in ADAPTERS)])


def as_in_docs(text):
    """A top-level page, with its links as they would be written in docs/."""
    return re.sub(r"\]\((?!https:|#)", "](../", text).replace("](../docs/", "](")


def on_files(files, config):
    pages = {
        name: as_in_docs((ROOT / path).read_text("utf-8")) for name, path in TOP_PAGES.items()
    } | {"docstrings.md": docstrings_page()}
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))

    texts = [file.content_string for file in files if file.is_documentation_page()]
    for path in set(SOURCE_LINK.findall("".join(texts))):
        text = f"# {path}\n\n````python\n{(ROOT / path).read_text('utf-8')}````\n"
        unlisted = InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, f"{path}.md", content=text, inclusion=unlisted))


def on_page_markdown(markdown, **_):
    for name, path in TOP_PAGES.items():
        markdown = markdown.replace(f"](../{path}", f"]({name}")
    return SOURCE_LINK.sub(r"](\1.md)", markdown)
