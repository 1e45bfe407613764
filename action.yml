name: enginecheck
description: Fail unless an engine computes each safetensors or GGUF checkpoint, and give every reason why not.
branding:
  icon: check-circle
  color: green

inputs:
  sources:
    description: Files, folders, glob patterns, hub ids or URLs, one a line.
    required: true
  targets:
    description: Target names or TOML files, one a line. An empty input leaves the choice to pyproject.toml.
  ignore:
    description: Warnings, unknown keys or unread tensors to waive, one a line.
  strict:
    description: true to fail on warnings too.
  deep:
    description: true to read every weight.
  config-only:
    description: true to judge config.json alone.
  context:
    description: Tokens of context.
  memory:
    description: The most memory that a model may need, such as 24GiB.
  sarif:
    description: A file to write SARIF to.
  junit:
    description: A file to write JUnit XML to.
  python-version:
    description: The Python to run on. The job's own is left as it is.
    default: "3.12"

outputs:
  exit-code:
    description: 0 for admitted, 1 for refused, 2 for unreadable or wrong usage.
    value: ${{ steps.check.outputs.exit-code }}
  report:
    description: The path of the report in JSON.
    value: ${{ steps.check.outputs.report }}

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v7
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false

    - id: install
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        venv=$(mktemp -d "$RUNNER_TEMP/enginecheck.XXXXXX")
        "$PYTHON" -I -m venv "$venv"
        python="$venv/bin/python"
        [ -e "$python" ] || python="$venv/Scripts/python.exe"
        "$python" -I -m pip install --quiet "$GITHUB_ACTION_PATH"
        echo "python=$python" >>"$GITHUB_OUTPUT"

    # Inputs reach the script through the environment, where no shell reads them as code.
    - id: check
      shell: bash
      env:
        PYTHON: ${{ steps.install.outputs.python }}
        SOURCES: ${{ inputs.sources }}
        TARGETS: ${{ inputs.targets }}
        IGNORE: ${{ inputs.ignore }}
        STRICT: ${{ inputs.strict }}
        DEEP: ${{ inputs.deep }}
        CONFIG_ONLY: ${{ inputs.config-only }}
        CONTEXT: ${{ inputs.context }}
        MEMORY: ${{ inputs.memory }}
        SARIF: ${{ inputs.sarif }}
        JUNIT: ${{ inputs.junit }}
      run: |
        work=$(mktemp -d "$RUNNER_TEMP/enginecheck.XXXXXX")
        arguments=(--format=text "--output=json=$work/report.json" "--output=markdown=$work/report.md")
        each_line() {
          while read -r line; do
            [ -z "$line" ] || arguments+=("$1$line")
          done <<<"${2//$'\r'/}"
        }
        switch() {
          case "$2" in
          "") ;;
          true | True | TRUE) arguments+=("--$1") ;;
          false | False | FALSE) arguments+=("--no-$1") ;;
          *) echo "The input $1 must be true or false." >&2 && echo "exit-code=2" >>"$GITHUB_OUTPUT" && exit 2 ;;
          esac
        }
        each_line --target= "$TARGETS"
        each_line --ignore= "$IGNORE"
        each_line --context= "$CONTEXT"
        each_line --memory= "$MEMORY"
        each_line --output=sarif= "$SARIF"
        each_line --output=junit= "$JUNIT"
        switch strict "$STRICT"
        switch deep "$DEEP"
        switch config-only "$CONFIG_ONLY"

        # A pattern that matches nothing stays as it is, and so is unreadable instead of passing.
        arguments+=(--)
        shopt -s globstar 2>/dev/null || true
        while read -r line; do
          if [ -e "$line" ]; then
            arguments+=("$line")
          else
            IFS=
            # shellcheck disable=SC2206
            arguments+=($line)
            unset IFS
          fi
        done <<<"${SOURCES//$'\r'/}"

        # -I keeps the repository's own modules from being imported.
        status=0
        "$PYTHON" -I -m enginecheck check "${arguments[@]}" || status=$?
        echo "exit-code=$status" >>"$GITHUB_OUTPUT"
        if [ -e "$work/report.md" ]; then
          cat "$work/report.md" >>"$GITHUB_STEP_SUMMARY"
          echo "report=$work/report.json" >>"$GITHUB_OUTPUT"
        fi
        exit "$status"
