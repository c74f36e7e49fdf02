# Runs a Keras script on two pods, under the KubeRay operator:
#
#     kubectl apply -f deploy/rayjob.yaml
#
# Push the image of deploy/Dockerfile to where your nodes can pull it, and put its name in both places below.
# Not tested: the test suite has no Kubernetes.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: autodist-ray-example
spec:
  # To outlive the head's pod, add --checkpoint-dir with a storage URI.
  entrypoint: autodist-ray run --strict --num-hosts 2 examples/plain_keras.py
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # The head runs the script, and no replica.
      template:
        spec:
          containers:
            - name: head
              image: autodist-ray
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: hosts
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: autodist-ray
                resources:
                  # For GPUs, add nvidia.com/gpu.
                  limits: {cpu: "4", memory: 8Gi}
