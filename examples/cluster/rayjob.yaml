# One run on Kubernetes, in a cluster that KubeRay 1.6 or later starts for it: kubectl apply -f rayjob.yaml
#
# It needs the Dockerfile's two images where the cluster can pull them, and a ReadWriteMany volume claim called
# hybrid-data, which user 1000 can write, with the inputs in it. The run folder is there too, so a second try resumes.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: hybrid-fold
spec:
  # A job that fails is tried again on a new cluster, which a failed query is not worth.
  entrypoint: >-
    hybrid run fold /data/queries.fasta --db /data/uniref90.fasta --weights /data/alphafold2
    --gpus 2 --out /data/runs/fold --exit-zero
  # Ray would otherwise kill a job three seconds after asking it to stop.
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "120"
      HYBRID_CACHE: /data/cache
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
    headGroupSpec:
      rayStartParams:
        # Half of its cores are left to the driver.
        num-cpus: "2"
      template:
        spec:
          restartPolicy: Never
          terminationGracePeriodSeconds: 120
          containers:
            - name: ray-head
              image: &image hybrid:0.1.0
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: &mounts
                - {name: data, mountPath: /data}
          volumes: &volumes
            - name: data
              persistentVolumeClaim: {claimName: hybrid-data}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 1
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            terminationGracePeriodSeconds: 120
            containers:
              - name: ray-worker
                image: *image
                resources:
                  limits: {cpu: "16", memory: 32Gi}
                volumeMounts: *mounts
            volumes: *volumes
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            terminationGracePeriodSeconds: 120
            containers:
              - name: ray-worker
                image: hybrid:0.1.0-cuda
                resources:
                  limits: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1"}
                volumeMounts: *mounts
            volumes: *volumes
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
