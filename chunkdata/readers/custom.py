# Until every importer names the new modules.
def __getattr__(name):  # type: ignore
    moved = {
        "FileFormat": "chunkdata.readers.custom_format:FileFormat",
        "settings_of": "chunkdata.readers.settings:settings_of",
    }
    if name not in moved:
        raise AttributeError(name)
    return __import__("pkgutil").resolve_name(moved[name])
