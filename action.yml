name: enginecheck
description: Fail unless an engine computes each safetensors or GGUF checkpoint, and give every reason why not.
branding:
  icon: check-circle
  color: green

inputs:
  sources:
    description: Files, folders, glob patterns, hub ids, URLs or bucket prefixes, one a line.
    required: true
  recursive:
    description: true to check every checkpoint below each source.
  targets:
    description: Target names or TOML files, one a line. An empty input leaves the choice to pyproject.toml.
  ignore:
    description: Warnings, unknown keys, unread tensors or changes from the base to waive, one a line.
  strict:
    description: true to fail on warnings too.
  deep:
    description: true to read every weight.
  config-only:
    description: true to judge config.json alone.
  text-only:
    description: true to leave a vision tower out.
  as-family:
    description: Your claim that an unknown model_type computes what this family does.
  config:
    description: A config.json in place of the checkpoint's.
  context:
    description: Tokens of context.
  memory:
    description: The memory of each device, such as 24GiB.
  precision:
    description: exact or fast, which sizes the builtin engine's cache.
  exclude:
    description: Globs of the paths that a recursive search leaves out, one a line.
  baseline:
    description: An earlier JSON report. Only the findings that it lacks fail. false leaves out that of pyproject.toml.
  fail-on:
    description: The causes of the refusals that fail, of checkpoint, target and unknown; or none.
  raise:
    description: Codes of the notes and warnings that fail, one a line.
  base:
    description: The model that the sources were made from.
  adapter:
    description: A LoRA adapter to check against the sources.
  mmproj:
    description: A GGUF's tower, if it is not beside the model.
  sessions:
    description: Sessions at once, each of the whole context.
  tensor-parallel:
    description: Devices that share the model.
  kv-dtype:
    description: The cache's type, such as fp8.
  gpu:
    description: A name or a capability, such as H100 or 9.0.
  jobs:
    description: Sources at a time.
  json:
    description: A file to write the JSON report to, as for a new baseline.
  html:
    description: A file to write the HTML page to.
  sarif:
    description: A file to write SARIF to.
  junit:
    description: A file to write JUnit XML to.
  extras:
    description: Extras to install, such as s3, gcs or azure, with commas between them.
  python-version:
    description: The Python to run on. The job's own is left as it is.
    default: "3.12"

outputs:
  exit-code:
    description: 0 if nothing fails, 1 if a finding does, 2 for unreadable or wrong usage.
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
        EXTRAS: ${{ inputs.extras }}
      run: |
        venv=$(mktemp -d "$RUNNER_TEMP/enginecheck.XXXXXX")
        "$PYTHON" -I -m venv "$venv"
        python="$venv/bin/python"
        [ -e "$python" ] || python="$venv/Scripts/python.exe"
        "$python" -I -m pip install --quiet "$GITHUB_ACTION_PATH${EXTRAS:+[$EXTRAS]}"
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
        TEXT_ONLY: ${{ inputs.text-only }}
        AS_FAMILY: ${{ inputs.as-family }}
        CONFIG: ${{ inputs.config }}
        CONTEXT: ${{ inputs.context }}
        MEMORY: ${{ inputs.memory }}
        PRECISION: ${{ inputs.precision }}
        RECURSIVE: ${{ inputs.recursive }}
        EXCLUDE: ${{ inputs.exclude }}
        BASELINE: ${{ inputs.baseline }}
        FAIL_ON: ${{ inputs.fail-on }}
        RAISE: ${{ inputs.raise }}
        BASE: ${{ inputs.base }}
        ADAPTER: ${{ inputs.adapter }}
        MMPROJ: ${{ inputs.mmproj }}
        SESSIONS: ${{ inputs.sessions }}
        TENSOR_PARALLEL: ${{ inputs.tensor-parallel }}
        KV_DTYPE: ${{ inputs.kv-dtype }}
        GPU: ${{ inputs.gpu }}
        JOBS: ${{ inputs.jobs }}
        JSON: ${{ inputs.json }}
        HTML: ${{ inputs.html }}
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
        each_line --as-family= "$AS_FAMILY"
        each_line --config= "$CONFIG"
        each_line --context= "$CONTEXT"
        each_line --memory= "$MEMORY"
        each_line --precision= "$PRECISION"
        each_line --exclude= "$EXCLUDE"
        each_line --fail-on= "$FAIL_ON"
        each_line --raise= "$RAISE"
        each_line --base= "$BASE"
        each_line --adapter= "$ADAPTER"
        each_line --mmproj= "$MMPROJ"
        each_line --sessions= "$SESSIONS"
        each_line --tensor-parallel= "$TENSOR_PARALLEL"
        each_line --kv-dtype= "$KV_DTYPE"
        each_line --gpu= "$GPU"
        each_line --jobs= "$JOBS"
        case "$BASELINE" in
        false | False | FALSE) arguments+=(--no-baseline) ;;
        *) each_line --baseline= "$BASELINE" ;;
        esac
        each_line --output=json= "$JSON"
        each_line --output=html= "$HTML"
        each_line --output=sarif= "$SARIF"
        each_line --output=junit= "$JUNIT"
        switch recursive "$RECURSIVE"
        switch strict "$STRICT"
        switch text-only "$TEXT_ONLY"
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
          # GitHub drops a summary of more than 1 MiB.
          LC_ALL=C awk '(size += length + 1) > 1000000 { print "\nThe rest is left out."; exit } 1' \
            "$work/report.md" >>"$GITHUB_STEP_SUMMARY"
          echo "report=$work/report.json" >>"$GITHUB_OUTPUT"
        fi
        exit "$status"
