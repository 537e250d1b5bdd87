# One run on one GPU, on Kubernetes or OpenShift: any user id, no privileges and no network.
# Push the image to your registry and name it below. The claim `models` must hold a Hugging Face cache
# with the model in it (the folder that contains `hub`). Then:
#   kubectl create configmap tuner-config --from-file=config.yaml=configs/l40s-qwen3-14b.yaml
#   kubectl apply --filename docker/job.yaml
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tuner-results
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 5Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: tuner
spec:
  backoffLimit: 3
  podReplacementPolicy: Failed  # a second pod must not start while the first still holds the folder
  podFailurePolicy:
    rules:
      - action: Ignore  # an eviction is no fault of the run
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      - action: FailJob  # bad input, or nothing met the constraints: another try would end the same way
        onExitCodes: {containerName: tuner, operator: In, values: [2, 3]}
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 60
      shareProcessNamespace: true  # the pod's first process then reaps what vLLM leaves behind
      enableServiceLinks: false  # a Service named vllm would set VLLM_PORT
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        # fsGroup: 1001  # outside OpenShift, which picks its own, most volumes need this to be writable
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: tuner
          image: vllm-config-tuner:latest
          command:
            - sh
            - -c
            # A pod that replaces another continues its run.
            - |
              if [ -f "$RUN/study.db" ]; then exec tuner resume "$RUN"; fi
              exec tuner run "$CONFIG" --out "$RUN"
          env:
            - {name: CONFIG, value: /config/config.yaml}
            - {name: RUN, value: /results/night}
            - {name: HF_HUB_CACHE, value: /models/hub}
            - {name: HF_HUB_OFFLINE, value: "1"}
          resources:
            # The load generator needs cores of its own, or it measures itself.
            requests: {cpu: "8", memory: 32Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /config, readOnly: true}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: results, mountPath: /results}
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: config, configMap: {name: tuner-config}}
        - {name: models, persistentVolumeClaim: {claimName: models, readOnly: true}}
        - {name: results, persistentVolumeClaim: {claimName: tuner-results}}
        - {name: cache, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
