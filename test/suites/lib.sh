# Shared by the scripts that run a real client on one member. Source it with the server's path in $1.
set -euo pipefail
[ $# -eq 1 ] || { sed -n 2p "$0"; exit 2; }
here=$(cd "$(dirname "$0")" && pwd)
server=$(realpath "$1")
cache=$("$here/../scripts/peers")
dir=$(mktemp -d) pids=() taken=" "

finish() {
  local status=$?
  kill "${pids[@]}" 2>/dev/null || true
  wait
  if [ $status -eq 0 ]; then rm -rf "$dir"; else echo "FAIL; the logs are in $dir"; fi
}
trap finish EXIT
trap 'exit 130' INT TERM HUP

# free_port VARIABLE... tries to bind, below the range from which the kernel picks.
free_port() {
  local name port
  for name; do
    until port=$((20000 + RANDOM % 10000)) && [[ $taken != *" $port "* ]] &&
      perl -MIO::Socket::INET -e 'exit !IO::Socket::INET->new(LocalAddr => shift, Listen => 1)' "127.0.0.1:$port"; do :; done
    taken+="$port "
    printf -v "$name" %s "$port"
  done
}

# within SECONDS COMMAND... retries COMMAND until it succeeds.
within() {
  local end=$((SECONDS + $1))
  until "${@:2}" >"$dir/try.out" 2>&1; do
    [ $SECONDS -lt $end ] || { cat "$dir/try.out"; echo "timed out: ${*:2}"; return 1; }
    sleep 0.5
  done
}

# start_server sets $endpoint to the member's host and port.
start_server() {
  export NO_PROXY='*' no_proxy='*' # downloads are over
  local client peer
  free_port client peer
  endpoint=127.0.0.1:$client peer=http://127.0.0.1:$peer
  "$server" --name=m --data-dir="$dir/data" --initial-cluster="m=$peer" \
    --listen-client-urls="http://$endpoint" --advertise-client-urls="http://$endpoint" \
    --listen-peer-urls="$peer" --initial-advertise-peer-urls="$peer" >"$dir/server.log" 2>&1 &
  pids+=($!)
  within 30 curl -fsS -m 2 "http://$endpoint/health"
}
