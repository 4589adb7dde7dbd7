PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test lab sync lint notebooks docs record record-unmerged benchmarks

demo: .venv/installed  ## Train on digits, measure hubs and explanations, write an HTML page
	$(BIN)/hubnotes run hubs

test: .venv/installed  ## Run the tests; those on real data sets run if HUBNOTES_DATA has them
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile

lab: .venv/installed  ## Open the notebooks in JupyterLab
	$(BIN)/jupyter lab nbs

sync: .venv/installed  ## Format the notebooks and export the package from nbs/api
	$(BIN)/ruff check --quiet --select I --fix nbs
	$(BIN)/ruff format --quiet nbs
	$(BIN)/nbdev-clean
	find hubnotes -name '*.py' ! -name __init__.py -delete
	$(BIN)/nbdev-export
	$(BIN)/ruff check --quiet --select I,RUF022 --fix hubnotes
	$(BIN)/ruff format --quiet hubnotes

lint: .venv/installed  ## ruff on everything, mypy on the package
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

notebooks: .venv/installed  ## Run the API notebooks and guides; SAVE=--save refreshes their outputs
	TQDM_DISABLE=1 TRANSFORMERS_VERBOSITY=error \
		$(BIN)/nbdev-test --skip-folder-re '^([_.]|experiments)' --n-workers 2 --cell-timeout 600 $(SAVE)

docs: .venv/installed  ## Build the site into _docs
	@command -v quarto >/dev/null || { echo "make docs needs Quarto: https://quarto.org, or conda-forge's quarto" >&2; exit 1; }
	PYTHONPATH=$(CURDIR)/tools $(BIN)/nbdev-docs
	$(BIN)/python tools/finish_site.py _docs

# The saved galleries show only data that may be passed on.
SHOW := -p show "[fashion_mnist, news_sample]"
RECORD_hubs := $(SHOW)
RECORD_evidence := $(SHOW) -p datasets "[ag_news, news_sample]"
# The sweep trains the paper's model many times, so it uses a small one.
SMALL_BERT := google/bert_uncased_L-2_H-128_A-2
RECORD_corpus_size := -p retriever $(SMALL_BERT) -p reader $(SMALL_BERT) -p paper_seeds "[0, 1, 2]" -p documents 3 \
	-p pair_tokens 128 -p epochs 3 -p learning_rate 0.0003 -p bfloat16 false
RECORD_hub_anatomy := $(SHOW) -p datasets "[cifar10, mnist, fashion_mnist, 20newsgroups, news_sample]"

record: record-hubs record-hub_anatomy record-small_gallery record-unmerged record-remedies record-explanations record-hub_growth \
	record-retrieval_fixes record-retrieval record-corpus_size record-few_labels record-evidence record-trust  ## Refresh the recorded results (hours)

# A second run of small_gallery, of which only the rows are kept.
record-unmerged: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/hubnotes run small_gallery --profile cpu -p merge false -p losses triplet -p metrics euclidean \
		-p datasets "[cifar10, fashion_mnist]" -p seeds "[0, 1, 2]" --out runs/recorded/unmerged
	cp runs/recorded/unmerged/results.csv data/unmerged.csv

record-%: .venv/installed
	OMP_NUM_THREADS=1 HF_HUB_DISABLE_PROGRESS_BARS=1 $(BIN)/hubnotes run $* --profile cpu $(RECORD_$*) --out runs/recorded/$*
	cp runs/recorded/$*/results.csv data/$*.csv
	$(BIN)/jupyter nbconvert runs/recorded/$*/$*.ipynb --to notebook --output-dir nbs/experiments \
		--TagRemovePreprocessor.enabled=True --TagRemovePreprocessor.remove_cell_tags injected-parameters
	$(BIN)/nbdev-clean

benchmarks: .venv/installed  ## Time the package beside its peers, on an otherwise idle machine
	for name in reading search scale audit storage training retrieval few_labels; do $(BIN)/python benchmarks/$$name.py || exit 1; done

.venv/pyvenv.cfg: .python-version
	@command -v $(PYTHON) >/dev/null || { echo "$(PYTHON) is not installed. Install it, or name it: make PYTHON=/path/to/python" >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv

.venv/installed: .venv/pyvenv.cfg pyproject.toml
	@echo "Installing into .venv: about 7 GB, and some minutes."
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
