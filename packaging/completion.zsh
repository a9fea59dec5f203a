#compdef attnd attnctl
# The words come from --help, so they cannot go stale.

local program=$words[1]
local -a choices

if [[ $service == attnctl ]] && ((CURRENT == 2)); then
    choices=(${(f)"$($program --help | sed -nE 's/^  ([a-z]+)  +([A-Z].*)/\1:\2/p')"})
    _describe command choices
elif [[ $service == attnctl && $words[2] == cache && $PREFIX != -* ]] && ((CURRENT == 3)); then
    compadd drop
elif [[ $PREFIX != -* ]]; then
    _files
elif [[ $service == attnctl ]]; then
    compadd -- $($program $words[2] --help 2>/dev/null | sed -nE 's/^ +(-., )?(--[a-z0-9-]+).*/\2/p')
else
    compadd -- $($program --help | grep -oE -- '--[a-z]+(-[a-z]+)*( |=)' | tr -d ' =') \
        --{user,total}-{connections,fds,handles,requests,host-bytes,pinned-bytes,device-bytes}
fi
