# Needs the Dask operator, the image of cluster/docker, and a secret named bochner-s3 with the AWS_* variables.
#   kubectl apply --filename cluster/kubernetes/cluster.yaml
#   kubectl port-forward service/bochner-scheduler 8786
#   bochner submit job.yaml --scheduler 127.0.0.1:8786 --runs s3://BUCKET/runs
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: bochner
spec:
  worker:
    replicas: 4
    spec:
      automountServiceAccountToken: false
      containers:
        - name: worker
          image: bochner  # as pushed to your registry
          args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "4", --memory-limit, 8GiB, --no-dashboard]
          envFrom:
            - secretRef: {name: bochner-s3}
          resources:
            limits: {cpu: "4", memory: 8Gi}
  scheduler:
    spec:
      automountServiceAccountToken: false
      containers:
        - name: scheduler
          image: bochner
          args: [dask, scheduler, --no-dashboard]
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            - {name: http-dashboard, containerPort: 8787, protocol: TCP}
          readinessProbe:
            httpGet: {port: http-dashboard, path: /health}
          resources:
            limits: {cpu: "1", memory: 2Gi}
    service:
      type: ClusterIP
      selector: {dask.org/cluster-name: bochner, dask.org/component: scheduler}
      ports:
        - {name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm}
        - {name: http-dashboard, protocol: TCP, port: 8787, targetPort: http-dashboard}
---
# The scheduler has no login, so only the cluster's own pods and the operator may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: bochner
spec:
  podSelector:
    matchLabels: {dask.org/cluster-name: bochner}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {dask.org/cluster-name: bochner}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: dask-operator}
