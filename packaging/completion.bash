# shellcheck shell=bash
# Completion for attnd and attnctl. The words come from --help, so they cannot go stale. Where there is none, files are offered.

_attnd_words() {
    local program=$1 quota
    if [[ ${program##*/} == attnd ]]; then
        [[ ${COMP_WORDS[COMP_CWORD]} == -* ]] || return
        "$program" --help | grep -oE -- '--[a-z]+(-[a-z]+)*( |=)' | tr -d ' ='
        for quota in connections fds handles requests host-bytes pinned-bytes device-bytes; do
            echo "--user-$quota --total-$quota"
        done
    elif ((COMP_CWORD == 1)); then
        "$program" --help | sed -nE 's/^  ([a-z]+)  +[A-Z].*/\1/p'
    elif ((COMP_CWORD == 2)) && [[ ${COMP_WORDS[1]} == cache && ${COMP_WORDS[2]} != -* ]]; then
        echo drop
    elif [[ ${COMP_WORDS[COMP_CWORD]} == -* ]]; then
        "$program" "${COMP_WORDS[1]}" --help 2>/dev/null | sed -nE 's/^ +(-., )?(--[a-z0-9-]+).*/\2/p'
    fi
}

_attnd() {
    mapfile -t COMPREPLY < <(compgen -W "$(_attnd_words "$1")" -- "$2")
}

complete -o default -F _attnd attnd attnctl
