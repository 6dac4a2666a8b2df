runtime-endpoint: unix:///run/containerd/containerd.sock
timeout: 60
