# An example that has not been run. It needs KubeRay 1.6 or later, NVIDIA's device plugin, the three
# volume claims, and a worker group like `north` for each site. The image needs secure-fl, a user
# 1000, and a file ray_bootstrap_config.yaml with the content `{}` in that user's home folder.
# Add the TLS variables of cluster.md to every container.
#
# If the cluster is one hospital's own, keep only its worker group, and submit its standing service:
#   ray job submit --no-wait --entrypoint-resources='{"site:north": 1}' -- secure-fl serve --site north
# Ray does not restart a job, so submit it again whenever the head's or the worker's pod is replaced.
#
# Do not set `fsGroup`. At every mount it opens all files to the group, and secure-fl refuses a key
# that others can read. The init containers hand each volume to the user instead. If your cluster
# allows no root container, leave them out, and have the volumes made with that owner.
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: study}
spec:
  rayVersion: "2.61.0"    # exactly what `ray --version` prints in the image
  authOptions: {mode: token}
  headGroupSpec:
    # Submit through `kubectl port-forward HEAD_POD 8265`.
    rayStartParams: {dashboard-host: 127.0.0.1}
    template:
      spec:
        securityContext: {runAsUser: 1000, runAsGroup: 1000}
        initContainers:
          - name: own-volume
            image: registry.example/secure-fl:TAG
            command: [chown, "1000:1000", /srv/runs]
            securityContext: {runAsUser: 0}
            volumeMounts: [{name: runs, mountPath: /srv/runs}]
        containers:
          - name: head
            image: registry.example/secure-fl:TAG
            env:
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - {name: RAY_USAGE_STATS_REPORT_URL, value: disabled}
              - {name: RAY_health_check_failure_threshold, value: "50"}
              - {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: "600"}
            resources: {limits: {cpu: 2, memory: 8Gi}}
            volumeMounts: [{name: runs, mountPath: /srv/runs}]
        volumes: [{name: runs, persistentVolumeClaim: {claimName: runs}}]
  workerGroupSpecs:
    - groupName: north
      replicas: 1
      minReplicas: 1
      maxReplicas: 1
      rayStartParams:
        resources: '"{\"site:north\": 1}"'
      template:
        spec:
          nodeSelector: {hospital: north}
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          securityContext: {runAsUser: 1000, runAsGroup: 1000}
          initContainers:
            - name: own-volume
              image: registry.example/secure-fl:TAG
              command: [chown, "1000:1000", /srv/secure-fl]
              securityContext: {runAsUser: 0}
              volumeMounts: [{name: state, mountPath: /srv/secure-fl}]
          containers:
            # Run `secure-fl enrol` or `keygen`, and `approve`, here with `kubectl exec`.
            - name: site
              image: registry.example/secure-fl:TAG
              env:
                - {name: SECURE_FL_HOME, value: /srv/secure-fl}
                - {name: HF_HOME, value: /srv/secure-fl/.huggingface}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_USAGE_STATS_REPORT_URL, value: disabled}
                - {name: RAY_health_check_failure_threshold, value: "50"}
                - {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: "600"}
              # KubeRay tells Ray of the cores and the GPU from these limits.
              resources: {limits: {cpu: 8, memory: 32Gi, nvidia.com/gpu: 1}}
              volumeMounts:
                - {name: state, mountPath: /srv/secure-fl}
                - {name: scans, mountPath: /srv/scans, readOnly: true}
          volumes:
            - {name: state, persistentVolumeClaim: {claimName: north-state}}
            - {name: scans, persistentVolumeClaim: {claimName: north-scans}}
