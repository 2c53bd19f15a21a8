#!/bin/bash
# cached_cc.sh FOLDER COMPILER ARGUMENTS... -o LIBRARY -lm
set -e
folder=$1 library=${*: -2:1}
shift
kept=$folder/$(printf '%s\n' "${@:1:$#-2}" | cksum | tr ' ' -)
[[ ! -f $kept ]] || exec cp "$kept" "$library"
"$@"
cp "$library" "$kept.$$"
mv "$kept.$$" "$kept"
