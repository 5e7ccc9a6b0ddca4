package main

import (
	"os"
	"os/signal"
	"syscall"
)

// A process that is killed writes no coverage counters, so make cover ends it by SIGUSR2.
func init() {
	if os.Getenv("GOCOVERDIR") == "" {
		return
	}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGUSR2)
	go func() {
		<-signals
		os.Exit(1)
	}()
}
