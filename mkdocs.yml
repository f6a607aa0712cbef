site_name: leo-rl
site_description: All-goals reinforcement learning in JAX and Equinox
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables]
validation: {omitted_files: warn, unrecognized_links: warn, anchors: warn}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: {show_root_heading: true, show_source: false, docstring_options: {warnings: false}}
nav:
  - The idea: index.md
  - getting-started.md
  - settings.md
  - environments.md
  - runs.md
  - pictures.md
  - parts.md
  - Guides:
      - guides/environment.md
      - guides/adapters.md
      - guides/gymnasium.md
      - guides/data.md
      - guides/goals.md
      - guides/rewards.md
      - guides/agent.md
      - guides/network.md
      - guides/memory.md
      - guides/pixels.md
      - guides/loss.md
      - guides/commanding.md
      - guides/evaluating.md
      - guides/comparing.md
      - guides/statistics.md
      - guides/goal-graph.md
      - guides/export.md
  - Methods:
      - methods/index.md
      - methods/leo.md
      - methods/dual-leo-pqn.md
      - methods/dual-leo-ppo.md
      - methods/pqn.md
      - methods/pqn-her.md
      - methods/pqn-all-goals.md
      - methods/ppo.md
      - methods/q-map.md
      - methods/continuous.md
  - results.md
  - speed.md
  - purejaxgcrl.md
  - api.md
  - architecture.md
