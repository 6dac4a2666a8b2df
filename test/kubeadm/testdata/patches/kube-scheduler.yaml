# An upgrade would otherwise take back the 15 minutes that init.yaml allows for a start.
spec:
  containers:
    - name: kube-scheduler
      startupProbe: {failureThreshold: 90}
