name: Test and publish the site

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - uses: quarto-dev/quarto-actions/setup@v2
      - run: bash .ci/run
      - uses: actions/upload-pages-artifact@v3
        with:
          path: _docs

  publish:
    if: github.event_name == 'push' && github.ref == 'refs/heads/main'
    needs: test
    runs-on: ubuntu-latest
    permissions:
      id-token: write
      pages: write
    environment: github-pages
    steps:
      - uses: actions/deploy-pages@v4
