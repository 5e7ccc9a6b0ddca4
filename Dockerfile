# For those who build on Caddy's own images. `make image` needs neither them nor Docker.
FROM caddy:2.11.9-builder AS builder
# A binary with file capabilities cannot start in a pod that drops them all.
RUN XCADDY_SETCAP=0 xcaddy build --with github.com/certmount/caddy-certmount

FROM caddy:2.11.9
COPY --from=builder /usr/bin/caddy /usr/bin/caddy
