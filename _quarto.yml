# `make docs` builds the site from the notebooks that the sidebar lists. Give a new notebook a line where it is best read.
project:
  type: website
  output-dir: _docs

execute:
  enabled: false

format:
  html:
    theme: default
    toc: true
    html-math-method: mathml
    code-overflow: wrap
    fontsize: 15px
    tbl-colwidths: false
    grid:
      body-width: 1060px
      sidebar-width: 280px
      margin-width: 200px

website:
  title: sqlrl_lab
  page-navigation: true
  sidebar:
    style: docked
    search: true
    collapse-level: 2
    contents:
      - text: Quickstart
        href: index.ipynb
      - section: Guides
        contents:
          - guides/own_data.ipynb
          - guides/rewards.ipynb
          - guides/verifier.ipynb
          - guides/evaluation.ipynb
          - guides/runs.ipynb
          - guides/dashboard.ipynb
          - guides/recipes.ipynb
          - guides/repair.ipynb
          - guides/cleaning.ipynb
          - guides/dialogue.ipynb
          - guides/own_task.ipynb
          - guides/serving.ipynb
          - guides/scaling.ipynb
          - guides/demo.ipynb
          - guides/benchmarks.ipynb
      - section: Experiments
        contents:
          - experiments/spider.ipynb
          - experiments/ppo_spider.ipynb
          - experiments/grpo_bird.ipynb
          - experiments/grpo_repair.ipynb
          - experiments/grpo_cleaning.ipynb
          - experiments/ppdpp.ipynb
      - section: Source
        contents:
          - section: Core
            contents:
              - api/core/errors.ipynb
              - api/core/config.ipynb
              - api/core/settings.ipynb
              - api/core/digests.ipynb
              - api/core/behaviour.ipynb
              - api/core/files.ipynb
              - api/core/checkpoints.ipynb
              - api/core/markup.ipynb
              - api/core/display.ipynb
              - api/core/scores.ipynb
              - api/core/episodes.ipynb
              - api/core/task.ipynb
              - api/core/calls.ipynb
              - api/core/tools.ipynb
          - section: SQL
            contents:
              - api/sql/text.ipynb
              - api/sql/sandbox.ipynb
              - api/sql/execute.ipynb
              - api/sql/schema.ipynb
              - api/sql/compare.ipynb
              - api/sql/strict.ipynb
              - api/sql/official.ipynb
              - api/sql/verify.ipynb
              - api/sql/analysis.ipynb
              - api/sql/hardness.ipynb
              - api/sql/mutants.ipynb
              - api/sql/hints.ipynb
              - api/sql/profile.ipynb
              - api/sql/plan.ipynb
              - api/sql/generate.ipynb
              - api/sql/witness.ipynb
          - section: "Task: text-to-SQL"
            contents:
              - api/tasks/text2sql/problems.ipynb
              - api/tasks/text2sql/schema_text.ipynb
              - api/tasks/text2sql/mentions.ipynb
              - api/tasks/text2sql/prompts.ipynb
              - api/tasks/text2sql/tidy.ipynb
              - api/tasks/text2sql/replies.ipynb
              - api/tasks/text2sql/grading.ipynb
              - api/tasks/text2sql/partial_rewards.ipynb
              - api/tasks/text2sql/format_rewards.ipynb
              - api/tasks/text2sql/judge.ipynb
              - api/tasks/text2sql/presets.ipynb
              - api/tasks/text2sql/demo_database.ipynb
              - api/tasks/text2sql/demo_filters.ipynb
              - api/tasks/text2sql/demo_patterns.ipynb
              - api/tasks/text2sql/demo_questions.ipynb
              - api/tasks/text2sql/benchmarks.ipynb
              - api/tasks/text2sql/download.ipynb
              - api/tasks/text2sql/predictions.ipynb
              - api/tasks/text_files.ipynb
              - api/tasks/text2sql/cells.ipynb
              - api/tasks/text2sql/tables.ipynb
              - api/tasks/text2sql/answers.ipynb
              - api/tasks/text2sql/questions.ipynb
              - api/tasks/text2sql/own_data.ipynb
              - api/tasks/text2sql/audit.ipynb
              - api/tasks/text2sql/identity.ipynb
              - api/tasks/text2sql/prompted.ipynb
              - api/tasks/text2sql/task.ipynb
          - section: "Task: repair"
            contents:
              - api/tasks/repair/schemas.ipynb
              - api/tasks/repair/patterns.ipynb
              - api/tasks/repair/pipelines.ipynb
              - api/tasks/repair/engine.ipynb
              - api/tasks/repair/interpreter.ipynb
              - api/tasks/repair/worker.ipynb
              - api/tasks/repair/sandbox.ipynb
              - api/tasks/repair/problems.ipynb
              - api/tasks/repair/generate.ipynb
              - api/tasks/repair/replies.ipynb
              - api/tasks/repair/grading.ipynb
              - api/tasks/repair/env.ipynb
              - api/tasks/repair/rewards.ipynb
              - api/tasks/repair/mistakes.ipynb
              - api/tasks/repair/task.ipynb
          - section: "Task: cleaning"
            contents:
              - api/tasks/cleaning/problems.ipynb
              - api/tasks/cleaning/columns.ipynb
              - api/tasks/cleaning/tables.ipynb
              - api/tasks/cleaning/generate.ipynb
              - api/tasks/cleaning/profile.ipynb
              - api/tasks/cleaning/grading.ipynb
              - api/tasks/cleaning/env.ipynb
              - api/tasks/cleaning/pairs.ipynb
              - api/tasks/cleaning/task.ipynb
          - section: "Task: dialogue"
            contents:
              - api/tasks/dialogue/scenario.ipynb
              - api/tasks/dialogue/published.ipynb
              - api/tasks/dialogue/cases.ipynb
              - api/tasks/dialogue/prices.ipynb
              - api/tasks/dialogue/talk.ipynb
              - api/tasks/dialogue/game.ipynb
              - api/tasks/dialogue/simulation.ipynb
              - api/tasks/dialogue/speakers.ipynb
              - api/tasks/dialogue/critics.ipynb
              - api/tasks/dialogue/check.ipynb
              - api/tasks/dialogue/labels.ipynb
              - api/tasks/dialogue/selfplay.ipynb
              - api/tasks/dialogue/recorded.ipynb
              - api/tasks/dialogue/baselines.ipynb
              - api/tasks/dialogue/task.ipynb
          - section: Models
            contents:
              - api/models/tiny.ipynb
              - api/models/precision.ipynb
              - api/models/templates.ipynb
              - api/models/escapes.ipynb
              - api/models/chat.ipynb
              - api/models/tree.ipynb
              - api/models/attention.ipynb
              - api/models/layers.ipynb
              - api/models/loading.ipynb
              - api/models/walk.ipynb
              - api/models/logprobs.ipynb
              - api/models/draw.ipynb
              - api/models/memory.ipynb
              - api/models/prefill.ipynb
              - api/models/cache.ipynb
              - api/models/static.ipynb
              - api/models/decode.ipynb
              - api/models/plain.ipynb
              - api/models/seq2seq.ipynb
              - api/models/budgets.ipynb
              - api/models/weights.ipynb
              - api/models/policy.ipynb
              - api/models/planner.ipynb
              - api/models/endpoint.ipynb
          - section: Runs
            contents:
              - api/runs/statistics.ipynb
              - api/runs/report.ipynb
              - api/runs/shards.ipynb
              - api/runs/run.ipynb
              - api/runs/writer.ipynb
              - api/runs/sharing.ipynb
              - api/runs/rescore.ipynb
              - api/runs/arms.ipynb
              - api/runs/comparison.ipynb
              - api/runs/scan.ipynb
              - api/runs/search.ipynb
              - api/runs/diagnosis.ipynb
              - api/runs/watch.ipynb
          - section: Training
            contents:
              - api/training/rollout.ipynb
              - api/training/algorithm.ipynb
              - api/training/muon.ipynb
              - api/training/processes.ipynb
              - api/training/learner.ipynb
              - api/training/metrics.ipynb
              - api/training/sft.ipynb
              - api/training/objectives.ipynb
              - api/training/grpo.ipynb
              - api/training/gae.ipynb
              - api/training/ppo.ipynb
              - api/training/reinforce.ipynb
              - api/training/prompts.ipynb
              - api/training/evaluation.ipynb
              - api/training/heap.ipynb
              - api/training/loop.ipynb
              - api/training/identity.ipynb
              - api/training/estimate.ipynb
              - api/training/trackers.ipynb
              - api/training/start.ipynb
          - section: Views
            contents:
              - api/views/curves.ipynb
              - api/views/compare.ipynb
              - api/views/controls.ipynb
              - api/views/style.ipynb
              - api/views/charts.ipynb
              - api/views/overview.ipynb
              - api/views/episode.ipynb
              - api/views/groups.ipynb
              - api/views/playground.ipynb
              - api/views/board.ipynb
              - api/views/dashboard.ipynb
              - api/views/page.ipynb
          - section: Bridges
            contents:
              - api/bridges/hub.ipynb
              - api/bridges/rollouts.ipynb
              - api/bridges/trl_tools.ipynb
              - api/bridges/trl_pieces.ipynb
              - api/bridges/trl_engine.ipynb
              - api/bridges/unsloth.ipynb
              - api/bridges/openenv_host.ipynb
              - api/bridges/openenv_app.ipynb
              - api/bridges/openenv_server.ipynb
              - api/bridges/openenv_client.ipynb
          - section: Workbench
            contents:
              - api/workbench.ipynb
              - api/rewards.ipynb
              - api/dialogue.ipynb
              - api/package.ipynb
          - section: Recipes and the command
            contents:
              - api/recipes/recipe.ipynb
              - api/recipes/text2sql.ipynb
              - api/recipes/repair.ipynb
              - api/recipes/cleaning.ipynb
              - api/recipes/dialogue.ipynb
              - api/recipes/catalog.ipynb
              - api/cli.ipynb
