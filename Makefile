CONFIG ?= configs/quickstart.yaml
BIN := .venv/bin

.PHONY: train test setup lint test-cluster test-vllm docs pins

train: setup  ## Train CONFIG; overrides go in ARGS, as in ARGS="learner.max_steps=10"
	@$(BIN)/rollbook train $(CONFIG) $(ARGS)

test:  ## Run the tests; those whose server or package is missing are skipped, except in CI
	@scripts/setup dev
	@scripts/install-servers || test -z "$$CI"
	@scripts/install-mcp-servers || test -z "$$CI"
	@scripts/install-environments || test -z "$$CI"
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

setup:  ## Build .venv; add extras with EXTRAS=vllm,wandb
	@scripts/setup "$(EXTRAS)"

lint:
	@scripts/setup dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-cluster:  ## Run the tests that start many processes: layouts, Ray nodes, faults, a browser
	@scripts/setup dev
	@scripts/install-servers || test -z "$$CI"
	$(BIN)/pytest -m cluster --numprocesses 2 --dist loadfile $(ARGS)

test-vllm:  ## Run the tests that need a real vLLM engine, on an x86 CPU
	@scripts/vllm-cpu-env
	@scripts/install-vllm-wheel || test -z "$$CI"
	.venv-vllm/bin/pytest -m wheel tests/sampler/engines/test_vllm_wheel.py
	.venv-vllm/bin/pytest -m vllm --numprocesses 2 --dist loadfile \
		--ignore tests/sampler/engines/test_vllm_wheel.py tests/sampler/engines \
		tests/sampler/rollouts/test_on_engines.py tests/sampler/tool_parsers/test_against_vllm.py \
		tests/service/test_on_ray.py tests/service/runs/test_teacher_servers.py $(ARGS)

docs: setup  ## Rewrite the option tables in docs/reference/config.md from the code
	$(BIN)/python scripts/config_reference.py

pins: setup  ## Pin what pyproject.toml has gained; existing pins stay
	$(BIN)/uv pip compile --quiet pyproject.toml --all-extras --universal --python-version 3.11 \
		--no-header --no-annotate --output-file requirements/pins.txt
