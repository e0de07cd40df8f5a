# Until every importer names the new modules.
def __getattr__(name):  # type: ignore
    moved = {
        "MANIFEST": "chunkdata.readers.folders.manifest:MANIFEST",
        "PART_NAME": "chunkdata.readers.folders.manifest:PART_NAME",
        "VERSION": "chunkdata.readers.folders.manifest:VERSION",
        "Manifest": "chunkdata.readers.folders.manifest:Manifest",
        "parse_manifest": "chunkdata.readers.folders.manifest:parse_manifest",
        "ARRAYS": "chunkdata.readers.formats.stored_values:ARRAYS",
        "MIXED": "chunkdata.readers.formats.stored_values:MIXED",
        "NESTED_TUPLE": "chunkdata.readers.formats.stored_values:NESTED_TUPLE",
        "NESTED_VALUE": "chunkdata.readers.formats.stored_values:NESTED_VALUE",
        "Kind": "chunkdata.readers.formats.stored_values:Kind",
        "Part": "chunkdata.readers.folders.manifest:OutputFile",
    }
    if name not in moved:
        raise AttributeError(name)
    return __import__("pkgutil").resolve_name(moved[name])
