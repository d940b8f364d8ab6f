FROM rust:1.95-trixie AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/usr/local/cargo/git \
    --mount=type=cache,target=/src/target \
    cargo build --release --locked && cp target/release/{{project-name}} /operator

# This image has the C library and root certificates, and no shell.
FROM gcr.io/distroless/cc-debian13:nonroot
COPY --from=build /operator /operator
# The kubelet can check `runAsNonRoot` only if the user is a number.
USER 65532:65532
ENTRYPOINT ["/operator"]
