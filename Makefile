PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test test-slow bench reproduce birds lock

demo: $(VENV)/.plain
	$(BIN)/fieldmark demo

test: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# Full trainings and accuracy runs.
test-slow: $(VENV)/.dev
	$(BIN)/pytest -m slow --numprocesses 2 --dist loadfile

# make bench COLLECTION=path/to/CUB_200_2011 FIELD=kinmen/photos.csv; by default, drawn birds.
bench: $(VENV)/.dev
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python benchmarks/run.py \
		$(COLLECTION:%=--collection %) $(FIELD:%=--field %)

# make reproduce COLLECTION=path/to/CUB_200_2011; run it again to go on after an interruption.
reproduce: $(VENV)/.dev
	$(BIN)/fieldmark reproduce $(COLLECTION)

# make birds COLLECTION=path/to/CUB_200_2011 remakes the packaged guide.
BIRDS_CREDIT := Trained on CUB-200-2011 (Wah, Branson, Welinder, Perona and Belongie 2011). \
For non-commercial research and education only.
birds: $(VENV)/.dev
	$(BIN)/fieldmark build $(COLLECTION) -o $(VENV)/birds.guide --overwrite
	$(BIN)/fieldmark pack $(VENV)/birds.guide -o src/fieldmark/trained/birds --credit "$(BIRDS_CREDIT)" --overwrite
	rm -f src/fieldmark/trained/birds/.lock

# Records the versions in the environment. Upgrade packages there first, and run the tests.
lock: $(VENV)/.dev
	{ head -n 1 requirements.lock; $(BIN)/python -m pip freeze --exclude fieldmark | sed 's/+cpu$$//'; } > $(VENV)/lock
	mv $(VENV)/lock requirements.lock

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.plain: pyproject.toml requirements.lock | $(BIN)/python
	$(INSTALL) --constraint requirements.lock --editable .
	touch $@

$(VENV)/.dev: pyproject.toml requirements.lock | $(BIN)/python
	$(INSTALL) --constraint requirements.lock --editable '.[dev]'
	touch $@ $(VENV)/.plain
