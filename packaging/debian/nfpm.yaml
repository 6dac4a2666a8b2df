name: plinth
arch: ${ARCH}
version: ${VERSION}
section: database
maintainer: The Plinth project
homepage: https://github.com/plinthdb/plinth
description: |-
  drop-in replacement for etcd
  A replicated key-value store that speaks etcd's API and takes its flags.
depends: [passwd]
contents:
  - {src: "${WORK}/plinth", dst: /usr/bin/plinth, expand: true, file_info: {mode: 0755}}
  - {src: "${WORK}/completion.bash", dst: /usr/share/bash-completion/completions/plinth, expand: true}
  - {src: "${WORK}/completion.zsh", dst: /usr/share/zsh/vendor-completions/_plinth, expand: true}
  - {src: "${WORK}/completion.fish", dst: /usr/share/fish/vendor_completions.d/plinth.fish, expand: true}
  - {src: packaging/debian/plinth.service, dst: /lib/systemd/system/plinth.service, file_info: {mode: 0644}}
  - {src: packaging/debian/plinth.yaml, dst: /etc/plinth/plinth.yaml, type: config|noreplace, file_info: {mode: 0644}}
  - {src: packaging/prometheus/alerts.yaml, dst: /usr/share/plinth/alerts.yaml, file_info: {mode: 0644}}
  - {src: packaging/grafana/plinth.json, dst: /usr/share/plinth/dashboard.json, file_info: {mode: 0644}}
  - {src: LICENSE, dst: /usr/share/doc/plinth/copyright, file_info: {mode: 0644}}
scripts:
  postinstall: packaging/debian/postinst
  preremove: packaging/debian/prerm
