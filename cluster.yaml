# A Ray cluster on AWS with this checkout installed. From the checkout's root, with each FILL-THIS-IN below filled in:
#
#   pip install ".[cluster]" boto3
#   ray get-auth-token --generate > /dev/null
#   ray up cluster.yaml
#   ray dashboard cluster.yaml &    # An SSH tunnel to the job server.
#   hybrid submit --address http://127.0.0.1:8265 -- run fold queries.fasta --gpus 2 --out runs/a
#   ray down cluster.yaml           # This deletes the head's disk, so bring back your outputs first.

cluster_name: hybrid
auth_mode: token
max_workers: 12
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head

available_node_types:
  head:
    # Half of its cores are left to the driver, and to the stages that run beside it, such as Kissat.
    resources: {CPU: 4}
    node_config:
      InstanceType: m7i.2xlarge
      # Ubuntu 24.04 with an NVIDIA driver for CUDA 13. Ray's default image is too old. To find your region's:
      #   aws ssm get-parameter --region us-west-2 --query Parameter.Value --name \
      #     /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      ImageId: &image ami-FILL-THIS-IN
      # A group that admits SSH from your own address, and anything from itself. Ray's own admits SSH from anywhere.
      SecurityGroupIds: &group [sg-FILL-THIS-IN]
      # A profile with the rights in examples/cluster/head-policy.json. Ray's own has all of EC2 and S3. Workers get none.
      IamInstanceProfile: {Name: FILL-THIS-IN}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300, VolumeType: gp3}

  cpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 32}
    node_config:
      InstanceType: c7i.8xlarge
      ImageId: *image
      SecurityGroupIds: *group
      BlockDeviceMappings: *disk
      # The work on a node that is taken back is done again elsewhere. Remove this line to pay for on-demand nodes.
      InstanceMarketOptions: {MarketType: spot}

  gpu:
    # With no GPU node up, a run gets one only if it is given --gpus N.
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6e.2xlarge
      ImageId: *image
      SecurityGroupIds: *group
      BlockDeviceMappings: *disk
    # These take the place of setup_commands.
    worker_setup_commands:
      - &python >-
        test -x ~/venv/bin/pip || (sudo apt-get -o DPkg::Lock::Timeout=600 update &&
        sudo apt-get -o DPkg::Lock::Timeout=600 install -y python3-venv mmseqs2 &&
        python3 -m venv ~/venv && echo 'export PATH=~/venv/bin:$PATH' >> ~/.bashrc)
      - cd ~/hybrid && ~/venv/bin/pip install --constraint constraints.txt --editable ".[all,cuda]"

# Large databases and AlphaFold2's parameters must be at one path on every node: add them here, or mount a shared disk.
file_mounts:
  ~/hybrid/hybrid: hybrid
  ~/hybrid/pyproject.toml: pyproject.toml
  ~/hybrid/constraints.txt: constraints.txt
  ~/hybrid/README.md: README.md
  ~/hybrid/LICENSE: LICENSE
rsync_exclude: ["**/.*", "**/__pycache__"]
rsync_filter: [.gitignore]

setup_commands:
  - *python
  - cd ~/hybrid && ~/venv/bin/pip install --constraint constraints.txt --editable ".[all]"
head_setup_commands:
  - ~/venv/bin/pip install boto3
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
    --dashboard-host=127.0.0.1 --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
