PYTHON ?= python3
BIN := .venv/bin
INSTALL := -m pip install --quiet --disable-pip-version-check
# The last verifiers with the classic API, and what it needs that the current one does not.
CLASSIC := verifiers==0.3.1 mcp==1.30.0 openai-agents==0.28.0 aiolimiter griffelib httpx-sse pydantic-settings \
	python-dotenv setproctitle
# The large extras are compiled as they are imported, which takes a fraction of compiling them whole.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-llm test test-all test-lowest docs bench scores

demo: .venv/installed
	@PATH="$(CURDIR)/$(BIN):$$PATH" covey train hopper-es budget.minutes=2 budget.reward=3000 eval.every=20
	@echo "Put covey on your PATH first: . $(BIN)/activate"

demo-llm: .venv/installed-llm
	@PATH="$(CURDIR)/$(BIN):$$PATH" covey train concision-lora-es
	@echo "Put covey on your PATH first: . $(BIN)/activate"

test: SELECT := -m 'not slow'
test test-all: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(SELECT)

# Each direct dependency at the lowest version that pyproject.toml admits, but torch as pinned.
test-lowest:
	$(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/python $(INSTALL) --no-compile --constraint constraints.txt torch cma hypothesis pytest uv
	.venv-lowest/bin/uv pip install --python .venv-lowest --resolution lowest-direct \
		--editable '.[atari,llm,playground,ray,tensorboard,wandb]' --requirements pyproject.toml
	.venv-lowest/bin/python -m pytest $(TESTS)

docs: .venv/installed-dev
	$(BIN)/python docs/reference.py
	$(BIN)/python docs/charts.py

bench: .venv/installed-dev .venv-peers/installed .venv-rejax/installed .venv-evorl/installed
	$(BIN)/python benchmarks/speed.py --peers .venv-peers/bin/python
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/device_speed.py --peers .venv-peers/bin/python
	$(BIN)/python benchmarks/rl_speed.py
	$(BIN)/python benchmarks/hybrid_speed.py
	$(BIN)/python benchmarks/language_speed.py
	$(BIN)/python benchmarks/padded_speed.py
	$(BIN)/python benchmarks/judge.py
	$(BIN)/python benchmarks/cluster.py
	$(BIN)/python benchmarks/report_size.py
	$(BIN)/python benchmarks/maximize_workers.py
	.venv-peers/bin/python benchmarks/dapo_trl.py

scores: .venv/installed-dev .venv-peers/installed .venv-rliable/installed .venv-bbob/installed
	$(BIN)/python benchmarks/time_to_score.py --out runs/results
	$(BIN)/python benchmarks/results.py --out runs/results
	$(BIN)/python benchmarks/results.py swimmer-sbx hopper-sbx halfcheetah-sbx walker2d-sbx --seeds 0 --out runs/results
	$(BIN)/python benchmarks/scores.py
	$(BIN)/python benchmarks/quadruped.py --out runs/quadruped
	.venv-peers/bin/python benchmarks/memory.py
	.venv-peers/bin/python benchmarks/sb3_import.py --seeds 0 1 --out runs/sb3
	$(BIN)/python benchmarks/atari.py --out runs/pong
	$(BIN)/python benchmarks/cma_evaluations.py
	.venv-bbob/bin/python benchmarks/bbob.py
	$(BIN)/python benchmarks/mjx_robots.py
	$(BIN)/python benchmarks/mjx_transfer.py
	$(BIN)/python benchmarks/properties.py
	$(BIN)/python benchmarks/rl_scores.py
	$(BIN)/python benchmarks/hybrid_scores.py
	$(BIN)/python benchmarks/language_scores.py --out runs/language-scores
	$(BIN)/python benchmarks/language_methods.py
	$(BIN)/python benchmarks/auto_sigma.py
	$(BIN)/python benchmarks/diagnostics.py
	$(BIN)/python benchmarks/report_aggregates.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(INSTALL) --constraint constraints.txt --editable .
	$(BIN)/python -m compileall -q src
	@touch $@

.venv/installed-llm: .venv/installed
	$(BIN)/python $(INSTALL) --no-compile --constraint constraints.txt --editable '.[llm]'
	@touch $@

.venv/installed-dev: .venv/installed-llm
	$(BIN)/python $(INSTALL) --no-compile --constraint constraints.txt --editable '.[dev]'
	$(BIN)/python $(INSTALL) --no-compile --no-deps --upgrade --target .venv/verifiers-classic $(CLASSIC)
	@touch $@

.venv-peers/installed: benchmarks/peers.txt constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python $(INSTALL) --constraint constraints.txt --requirement benchmarks/peers.txt
	@touch $@

.venv-%/installed: benchmarks/peers-%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) --requirement $<
	@touch $@
