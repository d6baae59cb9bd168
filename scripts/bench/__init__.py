"""Each section is a module with `run(options) -> Iterator[Table]`, named in `__main__`."""
