apiVersion: v2
name: penchant
description: Online click-through-rate scoring with DIEN and R-TCN
type: application
version: 0.3.0
appVersion: "0.3.0"
kubeVersion: ">=1.27.0-0"
