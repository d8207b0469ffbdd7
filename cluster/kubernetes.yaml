# One fill on a cluster that the Dask operator starts for it and removes afterwards.
# Set the image, the two URLs and the number of replicas. The secret dmast-storage holds the variables
# AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
apiVersion: kubernetes.dask.org/v1
kind: DaskJob
metadata:
  name: dmast
spec:
  job:
    spec:
      restartPolicy: Never
      containers:
        - name: driver
          image: &image dmast:latest
          imagePullPolicy: IfNotPresent
          command: [sh, -c, 'exec dmast "$@" --scheduler "$DASK_SCHEDULER_ADDRESS"', dmast]
          args: [fill, "s3://BUCKET/cloudy.zarr", -o, "s3://BUCKET/filled.zarr"]
          envFrom: &storage
            - secretRef: {name: dmast-storage}
          resources:
            limits: {cpu: "1", memory: 4Gi}
  cluster:
    spec:
      worker:
        replicas: 8
        spec:
          containers:
            - name: worker
              image: *image
              imagePullPolicy: IfNotPresent
              args: [dask, worker, --name, $(DASK_WORKER_NAME), --nthreads, "1", --memory-limit, 4GiB, --no-dashboard]
              envFrom: *storage
              resources:
                limits: {cpu: "1", memory: 4Gi}
      scheduler:
        spec:
          containers:
            - name: scheduler
              image: *image
              imagePullPolicy: IfNotPresent
              args: [dask, scheduler, --no-dashboard]
              ports:
                - {name: tcp-comm, containerPort: 8786, protocol: TCP}
                - {name: http-dashboard, containerPort: 8787, protocol: TCP}
              readinessProbe:
                httpGet: {port: http-dashboard, path: /health}
                periodSeconds: 1
              resources:
                limits: {cpu: "1", memory: 2Gi}
        service:
          type: ClusterIP
          selector:
            dask.org/cluster-name: dmast
            dask.org/component: scheduler
          ports:
            - {name: tcp-comm, protocol: TCP, port: 8786, targetPort: tcp-comm}
            - {name: http-dashboard, protocol: TCP, port: 8787, targetPort: http-dashboard}
---
# Whoever can connect to a Dask process can run code in it, so only this job's pods and the operator may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dmast
spec:
  podSelector:
    matchLabels: {dask.org/cluster-name: dmast}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {dask.org/cluster-name: dmast}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: dask-operator}
