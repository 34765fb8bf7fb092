#!/usr/bin/env bash
# Writes ca.pem, cert.pem and key.pem into a new directory. Whoever holds key.pem can run any code on the cluster.
set -euo pipefail
umask 077
mkdir "${1:?Give the directory to make}"
cd "$1"

new_key=(-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 365)
openssl req -x509 "${new_key[@]}" -subj /CN=bochner-authority -keyout ca-key.pem -out ca.pem \
    -addext keyUsage=critical,keyCertSign
openssl req -x509 "${new_key[@]}" -subj /CN=bochner-member -keyout key.pem -out cert.pem \
    -CA ca.pem -CAkey ca-key.pem -addext basicConstraints=critical,CA:FALSE
rm ca-key.pem  # so that no further certificate can ever be issued
