#!/bin/sh
# Plants each bug of this directory, or those named, in a copy of the source, and prints the
# first seed that catches it. It fails if one gets through. FIRST and SEEDS choose the seeds.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
(cd "$here/../../.." && cp -R go.mod go.sum internal "$copy")
cd "$copy"

[ $# -gt 0 ] || set -- "$here"/*.patch
status=0
for bug; do
	bug=$(basename "$bug" .patch)
	patch -s -p1 <"$here/$bug.patch"
	go test -c -o sim.test ./internal/sim
	if caught=$(./sim.test -test.run TestSeeds -first "${FIRST:-1}" -seeds "${SEEDS:-10000}" | grep -o 'seed [0-9]* fails.*'); then
		echo "$bug: $caught"
	else
		echo "$bug: NOT CAUGHT"
		status=1
	fi
	patch -s -R -p1 <"$here/$bug.patch"
done
exit $status
