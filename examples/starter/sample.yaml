apiVersion: example.com/v1
kind: Site
metadata:
  name: blog
spec:
  html: hi
