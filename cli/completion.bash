# Completion of optstate's commands and options, for bash.

_optstate() {
    local word=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]} choices=
    local reading='--include --exclude --set --model --optimizer --names --plan --model-layout --hf-config --memory'
    local writing='--to --dp --tp --pp --stage --config --like --assets --merge-lora --dtype --weights --max-shard-size'
    writing+=' --compress --force --dry-run --ignore-crcs --ignore-checks --trust-objects --job --part'
    # bash splits --to=hf into three words.
    if [[ $word == = ]]; then
        word=
    elif [[ $previous == = ]]; then
        previous=${COMP_WORDS[COMP_CWORD - 2]}
    fi

    if ((COMP_CWORD == 1)) || [[ $previous == help ]]; then
        choices='inspect verify diff convert average config latest ls plot info help --help --version'
    elif [[ $word == -* ]]; then
        case ${COMP_WORDS[1]} in
        inspect) choices="--json --stats --layout $reading" ;;
        verify) choices=$reading ;;
        diff) choices="--atol --rtol --top --json --ignore-crcs $reading" ;;
        convert) choices="$writing $reading" ;;
        average) choices="--coefficients $writing $reading" ;;
        config) choices=--json ;;
        latest) choices="--quick --verify" ;;
        ls) choices="--json --verify" ;;
        plot) choices="--include --model --names" ;;
        esac
        choices+=' --help'
    else
        case $previous in
        --to) choices='native safetensors hf torch dcp deepspeed trainer megatron verl torchtitan neuron paddle' ;;
        --dtype) choices='fp32 bf16 fp16' ;;
        --stage) choices='1 2 3' ;;
        --model-layout) choices=hf ;;
        --weights) choices=master ;;
        esac
    fi
    mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$word")
}

# Where nothing is offered, paths are.
complete -o default -F _optstate optstate
