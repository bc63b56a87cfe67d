# Untested: the project's checks build no image.
FROM rust:1.95-bookworm AS build
COPY . /src
RUN cargo install --locked --path /src/crates/resurge-cli --root /usr/local

FROM debian:bookworm-slim
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates libssl3 \
 && rm -rf /var/lib/apt/lists/*
COPY --from=build /usr/local/bin/resurge /usr/local/bin/
USER 65534:65534
ENV RESURGE_LOG_FORMAT=json
ENTRYPOINT ["resurge"]
CMD ["run"]
