apiVersion: example.com/v1
kind: WebPage
metadata:
  name: hello
spec:
  html: |
    <h1>Hello, world</h1>
