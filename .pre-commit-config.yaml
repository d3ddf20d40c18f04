# The hooks run the tools that `make lint` installs, so they need no network and match CI.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: import-layers
        name: import layers
        entry: .venv/bin/lint-imports
        language: system
        files: ^(src/|pyproject\.toml$)
        pass_filenames: false
      - id: docs
        name: docs site
        entry: .venv/bin/zensical build --clean --strict
        language: system
        files: ^(docs/|mkdocs\.yml$)
        pass_filenames: false
      # It takes a minute from an empty cache, so it waits for a push.
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        types: [python]
        pass_filenames: false
        stages: [pre-push]

default_install_hook_types: [pre-commit, pre-push]
default_stages: [pre-commit]
