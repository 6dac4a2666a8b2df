# What the guest needs of kubeadm. It has no registry and no network, and emulation makes it slow.
kind: InitConfiguration
apiVersion: kubeadm.k8s.io/v1beta4
localAPIEndpoint: {advertiseAddress: 10.0.0.1}
nodeRegistration:
  ignorePreflightErrors: [all]
  taints: []
patches: {directory: /etc/kubernetes/patches}
skipPhases: [addon]
timeouts: {controlPlaneComponentHealthCheck: 15m, kubernetesAPICall: 5m}
---
# This document comes last, so that the manual's settings can be appended to it.
kind: ClusterConfiguration
apiVersion: kubeadm.k8s.io/v1beta4
kubernetesVersion: KUBERNETES_VERSION
imageRepository: localhost/kubernetes
encryptionAlgorithm: ECDSA-P256
# A slow guest misses the renewal of a lease, which would end these two.
controllerManager:
  extraArgs: [{name: leader-elect, value: "false"}]
scheduler:
  extraArgs: [{name: leader-elect, value: "false"}]
