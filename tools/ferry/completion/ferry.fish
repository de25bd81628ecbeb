# Completion for ferry in fish. The program itself knows the candidates.
function __ferry_candidates
    set -l words (commandline -opc)
    set -l typed (commandline -ct)
    $words[1] --complete $words[2..] "$typed" 2>/dev/null | string match -r '.+'
end
complete -c ferry -n '__ferry_candidates >/dev/null' -f -a '(__ferry_candidates)'
