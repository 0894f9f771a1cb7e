# SPDX-License-Identifier: Apache-2.0
# shellcheck shell=bash
# Completion for every relgate command, read from the command's own --help.

_relgate_subcommands() {
	sed -n '/^Commands:$/,/^$/s/^  \([a-z][a-z-]*\) .*/\1/p' <<<"$1"
}

_relgate() {
	local command=("$1") current=$2 help word choices

	help=$("${command[@]}" --help 2>/dev/null)
	for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
		[[ $word != -- ]] || return 0
		# Only a word that the help lists is ever passed to the command.
		if _relgate_subcommands "$help" | grep -qxFe "$word"; then
			command+=("$word")
			help=$("${command[@]}" --help 2>/dev/null)
		fi
	done
	if [[ $current == -* ]]; then
		choices=$(grep -oE -e '--[a-z][a-z0-9-]+' <<<"$help --help" | sort -u)
	else
		choices=$(_relgate_subcommands "$help")
	fi
	mapfile -t COMPREPLY < <(compgen -W "$choices" -- "$current")
}

complete -o default -F _relgate relgate relgatectl relgate-{audit,gateway,image,log}
