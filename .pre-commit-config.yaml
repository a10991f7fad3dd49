# These use .venv's tools, so their versions match CI's. Run `make install` first.
repos:
  - repo: local
    hooks:
      - { id: ruff-check, name: ruff check, entry: .venv/bin/ruff check --fix, language: system, types: [python] }
      - { id: ruff-format, name: ruff format, entry: .venv/bin/ruff format, language: system, types: [python] }
      - { id: mypy, name: mypy, entry: .venv/bin/mypy, language: system, types: [python], pass_filenames: false }
