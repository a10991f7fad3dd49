site_name: acot
site_dir: build/site
exclude_docs: "*.py"
theme: readthedocs
extra_css: [tables.css]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: { show_root_heading: true, show_source: false, heading_level: 3, members_order: source }
validation: { omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn }
nav:
  - index.md
  - tutorial.md
  - How-to:
      - how-to/prepare-data.md
      - how-to/clean-a-dataset.md
      - how-to/co-train.md
      - how-to/fine-tune-pi05.md
      - how-to/fine-tune-your-run.md
      - how-to/run-on-a-cluster.md
      - how-to/evaluate.md
      - how-to/compare-runs.md
      - how-to/visualize.md
      - how-to/detect-failures.md
      - how-to/set-up-an-arm.md
      - how-to/run-a-policy.md
      - how-to/use-from-python.md
      - how-to/write-a-plugin.md
      - how-to/serve.md
      - how-to/export.md
      - how-to/run-ablations.md
      - how-to/run-benchmarks.md
      - how-to/migrate.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/api.md
      - reference/outputs.md
      - reference/dataset-formats.md
      - reference/data-problems.md
      - reference/compatibility.md
      - reference/action-spaces.md
      - reference/safety.md
      - reference/simulator.md
      - reference/paper-recipes.md
      - reference/results.md
  - Explanation:
      - explanation/method.md
      - explanation/performance.md
      - explanation/architecture.md
      - explanation/glossary.md
