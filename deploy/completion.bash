# shellcheck shell=bash
# Completion for dsparam's programs. Their options and commands are read from their --help.

# Offers the lines of its input that begin as the word does. Workers' names pass here, so nothing is expanded.
_dsparam_offer() {
    local line
    while IFS= read -r line; do
        [[ $line != "$cur"* ]] || COMPREPLY+=("$(printf %q "$line")")
    done
}

_dsparam_words() {
    _dsparam_offer < <(printf '%s\n' "$@")
}

_dsparam_workers() {
    _dsparam_offer < <("$program" "${job[@]}" --timeout=1 --json 2>/dev/null | grep -oP '"name": ?"\K[^"\\]*(?=")')
}

_dsparam_value() {
    case "$1 $2" in
    --device\ * | --daemon-device\ *) _dsparam_words auto cpu cuda ;;
    --data-path\ *) _dsparam_words auto messages ;;
    --log-level\ *) _dsparam_words error warning info debug ;;
    *DIR) _filedir -d ;;
    *FILE | *PATH) _filedir ;;
    esac
}

_dsparam() {
    local program=$1 cur prev words cword split help name value i job=() operands=()
    _init_completion -s || return
    help=$("$program" --help 2>/dev/null) || return

    local -A takes=() # What each option calls its value.
    while read -r name value; do
        takes[$name]=$value
    done < <(grep -oP '^  \K--[a-z-]+( \S+)?' <<<"$help")

    for ((i = 1; i < cword; i++)); do
        name=${words[i]%%=*}
        if [[ ${words[i]} == -- && $program == *dsrun ]]; then
            _command_offset $((COMP_CWORD - cword + i + 1))
            return
        elif [[ $name != --* ]]; then
            operands+=("${words[i]}")
        elif [[ -n ${takes[$name]-} ]]; then
            [[ ${words[i]} == *=* ]] && value=${words[i]#*=} || value=${words[++i]}
            [[ ! $name =~ ^--(job-dir|server|key-file|control)$ ]] || job+=("$name=${value/#\~/$HOME}")
        fi
    done

    if [[ $prev == --* && -n ${takes[$prev]-} ]] || $split; then
        _dsparam_value "$prev" "${takes[$prev]-}"
    elif [[ $cur == -* || $program != *dsctl ]]; then
        _dsparam_words "${!takes[@]}"
    else
        case ${operands[*]} in
        '') _dsparam_offer < <(sed -n '/^Commands:/,/^$/s/^  \([a-z]\+\).*/\1/p' <<<"$help") ;;
        drain | evict) _dsparam_workers ;;
        diff | diff\ *) _filedir -d ;;
        plan) _filedir ;;
        set) _dsparam_words lr quota ;;
        esac
    fi
}

complete -F _dsparam dsctl dsparamd dsrun dsworker
